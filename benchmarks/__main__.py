"""Reproduce docs/performance.md. It needs Linux, the dev and llama extras, and an otherwise idle machine."""

import argparse
import os
from pathlib import Path

from huggingface_hub import constants as hub_constants

from benchmarks import (
    answers,
    commands,
    decoding,
    documents,
    gpu,
    indexes,
    limits,
    parallel,
    pipelines,
    search,
    speech,
    tables,
    towers,
    usage,
)
from benchmarks.harness import ROOT, Bench
from mtmd.checkpoint.formats.hub import cap_timeouts

SUITES = {
    suite.__name__: suite
    for module in (
        commands,
        decoding,
        documents,
        towers,
        usage,
        pipelines,
        limits,
        parallel,
        search,
        indexes,
        speech,
        answers,
        tables,
        gpu,
    )
    for suite in module.SUITES
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:<16}{suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all")
    parser.add_argument("--sides", nargs="+", type=int, default=[512, 1024, 2048])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "benchmarks", help="for models")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite {min(unknown)}")
    cap_timeouts()  # for the peers, which download through huggingface_hub
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(hub_constants.HF_HUB_ETAG_TIMEOUT)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.suites or SUITES:
        SUITES[name](Bench(args.folder.absolute(), args.threads, args.rounds, args.sides))
