"""`mtmd ocr`."""

import argparse

from mtmd.cli import answering, many, options
from mtmd.cli.running import collect_garbage_again

SUMMARY = "turn PDFs, scans and pictures of pages into Markdown"
_ENDINGS = ".md", ".markdown", ".txt"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, a URL, a folder, or - for a list on stdin")
    add("-o", "--output", metavar="OUT", help="x.md, or a folder for a file an input (default: stdout)")
    add("--no-upright", action="store_true", help="read each page as it lies, and never turn it")
    answering.add_model_options(parser, parallel=4, default="Granite-Docling")
    options.add_tower_options(parser)
    options.add_media_options(parser, video=False)
    parser.set_defaults(ray=None)


def command(args: argparse.Namespace) -> int:
    is_folder = many.output_or_stdout(args)
    if args.output and not is_folder and args.output.suffix.lower() not in _ENDINGS:
        args.usage_error("OUT is a .md file or a folder; end a new folder's name with /")

    from mtmd.jobs.ocr_task import OcrTask, print_pages, run_ocr_job
    from mtmd.tasks.ocr.ocr import OcrLoader

    budget = options.select_flags(args, "image_min_tokens", "image_max_tokens")
    for_chat = answering.loader_options(args, parallel=args.parallel)
    reading = OcrTask(loader=OcrLoader(**for_chat, **budget, upright=not args.no_upright))
    if not (job := many.new_job(args, args.inputs)).inputs:
        return 1
    collect_garbage_again()
    failed = (
        run_ocr_job(job, reading, args.output, is_directory=is_folder)
        if args.output
        else print_pages(job, reading, answering.print_text)
    )
    return many.end(args, job, *[f"{failed} marked as unread"] * bool(failed)) or int(bool(failed))
