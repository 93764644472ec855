"""Makers of random checkpoints, and llama.cpp as an oracle. The benchmarks use them too."""
