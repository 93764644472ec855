"""Resumable batch jobs over many files, on one machine or on Ray."""
