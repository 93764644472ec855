"""`mtmd convert`."""

import argparse
import os
import signal
import sys
from pathlib import Path

from mtmd.cli import options
from mtmd.cli.running import note

SUMMARY = "write a tower as an mmproj GGUF file for llama.cpp, or merge an adapter into a whole model"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.TOWER_HELP)
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="such as mmproj.gguf, or merged/ for the whole model",
    )
    parser.add_argument(
        "--type", choices=["f32", "f16", "bf16", "q8_0"], default="bf16", help="an mmproj's (default: bf16)"
    )
    options.add_checkpoint_options(parser)


def command(args: argparse.Namespace) -> int:
    from mtmd.checkpoint.loading.export import export_full_model, export_gguf, validate_output_path
    from mtmd.checkpoint.loading.loader import Loader

    output, file_type = Path(args.output), args.type
    is_whole = output.suffix.lower() != ".gguf" and (args.output.endswith(("/", os.sep)) or output.is_dir())
    if is_whole and args.type != "bf16":
        args.usage_error("--type is for an mmproj file; a folder keeps the model's types")
    loader = Loader(revision=args.revision, lora=args.lora, overrides=dict(args.override or ()))
    lazy_model = loader.open_model(args.model, full_shards=is_whole)
    validate_output_path(output, lazy_model.source_paths)
    adapter = lazy_model.location.adapter if lazy_model.location else None
    if adapter and adapter.decoder_targets and not is_whole:
        note(
            f"warning: {adapter.name} changes the text model, which no mmproj holds; -o merged/ writes it all"
        )
    # `kill` then unwinds as Ctrl-C does, which removes the draft.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if is_whole:
            export_full_model(lazy_model, lazy_model.location, output, progress=not args.quiet)
        else:
            export_gguf(lazy_model, output, file_type, progress=not args.quiet)
    finally:
        signal.signal(signal.SIGTERM, before)
    if not args.quiet:
        size = f"{output.stat().st_size / 1e6:,.1f} MB in {file_type}"
        note(f"{output}: {'the whole model' if is_whole else size}")
    return 0
