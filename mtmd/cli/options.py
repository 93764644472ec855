"""The flags that several commands share."""

import argparse
import json
import logging
import math
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import mtmd
from mtmd.cli.parser import Parser
from mtmd.cli.running import note
from mtmd.preprocess.budget import Budget

if TYPE_CHECKING:
    from mtmd.checkpoint.loading.loader import Loader
    from mtmd.media.opener import Opener

TOWER_HELP = "an mmproj GGUF, a safetensors folder or a hub name"
NO_MEDIA_OPTIONS = dict.fromkeys(("pages", "video_fps", "max_image_pixels", "to_srgb", "override", "sound"))


def new_parser(program: str, description: str, epilog: str | None = None) -> Parser:
    parser = Parser(
        prog=program,
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation would break when a flag is added
    )
    parser.add_argument("--version", action="version", version=f"mtmd {mtmd.__version__}")
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 1e-6 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _override(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def add_tower_options(parser: argparse.ArgumentParser, *, sets_the_model: bool = True) -> None:
    add = parser.add_argument_group("vision tower").add_argument
    if sets_the_model:
        add("--image-min-tokens", type=positive, metavar="N", help="enlarge a picture to at least N tokens")
        add("--image-max-tokens", type=positive, metavar="N", help="shrink a picture to at most N (faster)")
    precisions = "auto", "float32", "bfloat16", "int16", "int8"
    add("--precision", choices=precisions, default="auto", help="default: the fastest but int8")
    add("--device", help="a torch device, such as cpu or cuda:1 (default: the best present)")
    add("-t", "--threads", type=int, metavar="N", help="CPU threads (default: one a core)")
    kernels = "auto", "native", "torch", "triton", "reference"
    add("--kernels", choices=kernels, default="auto", help="default: the fastest")
    add_checkpoint_options(parser, overrides=sets_the_model)


def add_checkpoint_options(parser: argparse.ArgumentParser, *, overrides: bool = True) -> None:
    add = parser.add_argument_group("checkpoint").add_argument
    add("--revision", help="a branch, tag or commit on the hub")
    add("--offline", action="store_true", help="use only cached models, and download nothing")
    add("--lora", metavar="ADAPTER", help="a PEFT adapter to merge into the model: a folder or a hub name")
    if overrides:
        add(
            "--override",
            type=_override,
            action="append",
            metavar="NAME=VALUE",
            help="replace a tower setting",
        )
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress or timings")


def add_media_options(
    parser: argparse.ArgumentParser, *, max_pixels: int | None = None, pages: bool = True, video: bool = True
) -> None:
    add = parser.add_argument_group("reading media").add_argument
    parser.set_defaults(pages=None, video_fps=None, sound=None)
    if pages:
        add("--pages", metavar="LIST", help="the pages of a PDF or TIFF, such as 1-3,7 (default: all)")
    if video:
        add("--video-fps", type=_rate, metavar="RATE", help="frames to take a second (default: the model's)")
    limit = f"refuse larger pictures (default: {max_pixels or 178956970})"
    add("--max-image-pixels", type=positive, default=max_pixels, metavar="N", help=limit)
    add(
        "--to-srgb",
        action=argparse.BooleanOptionalAction,
        help="apply colour profiles and tone-map HDR (default: yes; embed and ask resume as OUT was begun)",
    )


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for line in record.getMessage().splitlines():
            note(line)


@contextmanager
def apply_process_flags(args: argparse.Namespace) -> Iterator[None]:
    """Apply --verbose and --offline, which are process-wide, for the duration of a command."""
    with ExitStack() as stack:
        if vars(args).get("verbose"):
            logger, handler = logging.getLogger("mtmd"), _StderrHandler()
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.setLevel(logging.DEBUG)
            logger.addHandler(handler)
        if args.offline:
            from huggingface_hub import constants

            if not constants.HF_HUB_OFFLINE:
                stack.callback(setattr, constants, "HF_HUB_OFFLINE", False)
                stack.callback(os.environ.pop, "HF_HUB_OFFLINE")
                constants.HF_HUB_OFFLINE = True
                os.environ["HF_HUB_OFFLINE"] = "1"  # for worker processes
        yield


def select_flags(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the flags that have the same name and meaning in Python."""
    return {name: getattr(args, name) for name in names}


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        **select_flags(args, "device", "precision", "revision", "lora", "kernels"),
        "threads": args.threads if args.threads and args.threads > 0 else None,
        "overrides": dict(args.override or ()),
        "progress": not args.quiet,
        "to_srgb": args.to_srgb is not False,
    } | ({"max_image_pixels": args.max_image_pixels} if args.max_image_pixels else {})


def loader(args: argparse.Namespace) -> "Loader":
    from mtmd.checkpoint.loading.loader import Loader

    return Loader(**load_options(args))


def budget(args: argparse.Namespace) -> Budget:
    return Budget(args.image_min_tokens, args.image_max_tokens)


def opener(args: argparse.Namespace, names: Collection[str] = ()) -> "Opener":
    """Return the opener of the typed inputs, `names`. Those that are stdin or a URL are read now."""
    from mtmd.cli.typed import read_remote_inputs
    from mtmd.media.decoding import MAX_PIXELS, ReadOptions
    from mtmd.media.opener import Opener

    reading = ReadOptions(args.max_image_pixels or MAX_PIXELS, args.to_srgb is not False)
    opener = Opener(reading, args.pages, args.video_fps, read_remote_inputs(args, names), args.sound)
    opener.raise_pillow_limit()
    return opener
