"""`mtmd` and its subcommands."""

import sys
from collections.abc import Sequence

from mtmd.cli import (
    answering,
    ask_many,
    convert,
    embed,
    inspect,
    ocr,
    options,
    search,
    serve,
    tag,
    transcribe,
)
from mtmd.cli.running import run


def main(argv: Sequence[str] | None = None) -> int:
    parser = options.new_parser("mtmd", "Work with vision towers. To ask about a picture, use mtmd-cli.")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = {
        "embed": embed,
        "search": search,
        "tag": tag,
        "ask": ask_many,
        "ocr": ocr,
        "transcribe": transcribe,
        "inspect": inspect,
        "convert": convert,
        "serve": serve,
    }
    for name, module in commands.items():
        summary = module.SUMMARY
        subparser = subcommands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_options(subparser)
        subparser.set_defaults(command=module.command, usage_error=subparser.error)
    argv = list(sys.argv[1:] if argv is None else argv)
    if chosen := subcommands.choices.get(argv[0] if argv else ""):
        argv[1:] = chosen.normalize_arguments(argv[1:])
    else:
        argv[:1] = parser.normalize_arguments(argv[:1])
    args, others = parser.parse_known_args(argv)
    if others:  # argparse takes positionals that follow a flag only from a parser without subcommands
        args = chosen.parse_intermixed_args(argv[1:]) if chosen else parser.parse_args(argv)
    answering.resolve_model_flags(args)
    with options.apply_process_flags(args):
        return run(lambda: args.command(args), quiet=args.quiet)
