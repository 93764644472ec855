"""`mtmd search`."""

import argparse
import json
import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from mtmd.cli import options
from mtmd.cli.running import note, one_line
from mtmd.files import exists
from mtmd.urls import without_secrets

if TYPE_CHECKING:
    from mtmd.index.hits import Hit, IndexSearcher
    from mtmd.index.index import Index
    from mtmd.index.searching import Searcher
    from mtmd.media.opener import Opener

SUMMARY = "find pictures, pages and moments in a folder of embeddings, or find its duplicates"


def add_options(parser: argparse.ArgumentParser) -> None:
    add_folder_options(parser)
    add = parser.add_argument
    add("text", nargs="?", metavar="TEXT", help="a sentence that describes the picture, or words on the page")
    add("--image", metavar="FILE", help="find what looks like this picture, page or video; - for stdin")
    add("-k", type=options.positive, default=10, metavar="N", help="how many hits (default: 10)")
    add(
        "--duplicates", action="store_true", help="list the copies: resized, recompressed, turned or mirrored"
    )
    add("--similar", action="store_true", help="list the groups of pictures that look alike")
    add("--threshold", type=float, metavar="COSINE", help="the least score of a hit (for --similar: 0.9)")
    add("--json", action="store_true", help="print one JSON array")
    add("--plot", metavar="FILE.png", help="draw the hits on a contact sheet")


def add_folder_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="what mtmd embed wrote")
    add("--under", type=Path, metavar="FOLDER", help="take only the files in this folder")
    add("--paths", action="store_true", help="print paths that open from here, in place of names")
    add("-m", "--model", help="where the folder's model is now (default: where it was)")
    options.add_tower_options(parser, sets_the_model=False)
    parser.set_defaults(**options.NO_MEDIA_OPTIONS)


def command(args: argparse.Namespace) -> int:
    in_groups = args.duplicates or args.similar
    if (args.text is not None) + (args.image is not None) + in_groups != 1:
        args.usage_error("give one of a sentence, --image, --duplicates and --similar")
    if args.text is not None and not args.text.strip():
        args.usage_error("the sentence is empty")
    if not in_groups and not -1 <= (args.threshold or 0) <= 1:
        args.usage_error("--threshold is a cosine, from -1 to 1")
    if args.plot and not args.plot.lower().endswith(".png"):
        args.usage_error("--plot needs a name that ends in .png")
    if args.text and exists(args.text) and Path(args.text).is_file():
        note(f"warning: {args.text} is taken as a sentence; to search by that file, use --image")
    from mtmd.cli import typed
    from mtmd.index.hits import USUAL_THRESHOLD, IndexSearcher
    from mtmd.index.index import Index

    finder = IndexSearcher(Index(args.folder), args.under)
    args.video_fps = finder.index.manifest.settings["video_fps"]
    opener = options.opener(args, [args.image] if args.image else [])
    if not in_groups:
        title, groups = args.text or without_secrets(f"Like {args.image}"), [_nearest(args, finder, opener)]
    elif args.similar or args.threshold is not None:
        if args.duplicates:
            note("warning: with --threshold these are similar items, and not copies; do not delete by them")
        threshold = USUAL_THRESHOLD if args.threshold is None else args.threshold
        title, groups = "Similar", finder.similar(threshold)
    else:
        title, groups = "Duplicates", finder.copies(progress=not args.quiet)
    _print(groups, args, in_groups=in_groups)
    if args.plot:
        from mtmd.cli.contact_sheet import draw_hits

        draw_hits(groups, title, opener, args.plot, args.image)
    typed.warn_of_unread_stdin()
    if not any(groups) and not args.quiet:
        nothing = "there are no duplicates" if args.duplicates else "nothing was found"
        note(nothing if finder.index.names else "the folder is empty")
    return 0


def searcher(args: argparse.Namespace, index: "Index") -> "Searcher":
    from mtmd.index.searching import Searcher

    (loader := options.loader(args)).prepare_kernels()
    return Searcher(index, loader, args.model)


def print_line(start: str, name: str, *notes: str, is_path: bool) -> None:
    """A path keeps its bytes, so that it opens, unless they would break the line."""
    if is_path and not sys.stdout.isatty() and not any(letter < " " for letter in name):
        sys.stdout.flush()
        sys.stdout.buffer.write(f"{start}\t".encode(errors="replace") + os.fsencode(name) + b"\n")
    else:
        print(start, *map(one_line, (name, *notes)), sep="\t")


def _nearest(args: argparse.Namespace, finder: "IndexSearcher", opener: "Opener") -> "list[Hit]":
    model, threshold = searcher(args, finder.index), -1 if args.threshold is None else args.threshold
    if args.text is None:
        return finder.nearest(model.media_vector(opener.one(args.image)), args.k, threshold=threshold)
    return finder.nearest(model.text_vectors([args.text])[0], args.k, sentence=args.text, threshold=threshold)


def _print(groups: "list[list[Hit]]", args: argparse.Namespace, *, in_groups: bool) -> None:
    if args.json:
        objects = [[hit.as_json() for hit in hits] for hits in groups]
        print(json.dumps(objects if in_groups else objects[0]))
        return
    for count, hits in enumerate(groups):
        print(end="\n" if count else "")
        for hit in hits:
            # People delete by a list of copies, so there a page never stands for its whole document.
            path = hit.place if in_groups else hit.path
            moment = None if hit.seconds is None else f"at {timedelta(seconds=int(hit.seconds))}"
            notes = filter(None, (moment, hit.snippet)) if sys.stdout.isatty() else ()
            print_line(f"{hit.score:.4f}", path if args.paths else hit.name, *notes, is_path=args.paths)
