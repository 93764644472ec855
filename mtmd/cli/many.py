"""What the commands that work through many inputs share: their flags, their fetching and their last line."""

import argparse
import os
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import mtmd
from mtmd.cli import options
from mtmd.cli.running import note
from mtmd.files import exists, is_url, split_page

if TYPE_CHECKING:
    from mtmd.jobs.runner import Job
    from mtmd.preprocess.preprocessor import Preprocessor

SEEN = "picture", "video"


def add_ray_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ray", nargs="?", const="local", metavar="ADDRESS", help="work on Ray (default: start one here)")
    add("--ray-workers", type=options.positive, metavar="N", help="default: one a GPU, or else one a node")


def check_ray_options(args: argparse.Namespace) -> None:
    if args.ray_workers and not args.ray:
        args.usage_error("--ray-workers needs --ray")
    if args.ray not in (None, "local") and (args.ray == "-" or exists(args.ray)):
        args.usage_error(f"--ray took the input {args.ray!r} for an address; put --ray after the inputs")


def has_folder(inputs: list[str]) -> bool:
    return any(map(os.path.isdir, inputs))


def kinds_for(tower: "Preprocessor") -> set[str]:
    """Return the kinds of file that a model takes from a folder."""
    return {"sound", "video"} if tower.config.is_for_sound else {*SEEN, *["sound"] * tower.hears}


def output_or_stdout(args: argparse.Namespace) -> bool:
    """Make the output a path, or None for stdout, and say whether it is a folder."""
    given, args.output = args.output, None if args.output in (None, "-") else Path(args.output)
    return bool(args.output) and (
        args.output.is_dir() or given.endswith("/") or not (args.output.suffix or args.output.exists())
    )


def new_job(args: argparse.Namespace, inputs: list[str], kinds: Collection[str] = SEEN) -> "Job":
    """Fetch the typed URLs, and list the other inputs. A URL that fails is skipped, like a bad file."""
    from mtmd.cli.typed import read_remote_inputs
    from mtmd.jobs.listing import FileLister
    from mtmd.jobs.ray_runner import RayRunner
    from mtmd.jobs.runner import Job

    fetched: dict[str, bytes] = {}
    job = Job(
        inputs=[],
        listing=FileLister(kinds),
        opener=replace(options.opener(args), contents=fetched),
        ray=RayRunner(args.ray, args.ray_workers) if args.ray else None,
        report=lambda message: note(f"skipped: {message}"),
        progress=not args.quiet,
    )
    for given in inputs:
        try:
            if is_url(given) and split_page(given)[0] not in fetched:
                fetched |= read_remote_inputs(args, [given])
            job.inputs.append(given)
        except mtmd.MediaError as error:
            job.skip(str(error))
    if job.inputs:
        job.list_inputs(args.output)
    return job


def warn_of_unreached(count: int) -> None:
    if count:
        note(
            f"warning: {count} kept whose files may be on a disk that is not mounted; "
            "if they were deleted, delete their folder too, and give the one above it as an input"
        )


def end(args: argparse.Namespace, job: "Job", *more_counts: str) -> int:
    """Say what was done, and return the exit code."""
    from mtmd.cli import typed

    typed.warn_of_unread_stdin()
    counts = [f"{job.stored_count} stored", f"{job.unchanged_count} unchanged", f"{job.failed_count} skipped"]
    counts += [f"{job.moved_count} moved or copied"] * bool(job.moved_count)
    counts += more_counts
    if others := job.listing.ignored_count:
        counts.append(f"{others} of other kinds")
    if not args.quiet:
        note(
            f"{args.output or 'stdout'}: {', '.join(counts)}, in {time.perf_counter() - job.start_time:.1f} s"
        )
    return 1 if job.failed_count else 0
