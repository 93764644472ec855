"""`mtmd ask`."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import mtmd
from mtmd.cli import answering, many, options
from mtmd.cli.running import collect_garbage_again, note

if TYPE_CHECKING:
    from mtmd.chat.loading import ChatLoader

SUMMARY = "ask one question about each of many pictures, pages or videos"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, a URL, a folder, or - for a list on stdin")
    answering.add_prompt_options(
        parser, "the question, in which <__media__> may place the item", required=True
    )
    add("-o", "--output", default="-", metavar="OUT", help="x.jsonl, x.csv or x.parquet (default: -, stdout)")
    add("--whole", action="store_true", help="one answer a document, from all its pages")
    add("--prune", action="store_true", help="drop the answers about deleted files")
    answering.add_schema_option(parser)
    many.add_ray_options(parser)
    answering.add_model_options(parser, parallel=4)
    # Greedy, so that a second run gives the same, and with an end, so that no loop holds up the rest.
    answering.add_reply_options(parser, tokens=2048, temperature=0)
    options.add_tower_options(parser)
    options.add_media_options(parser)
    answering.add_sound_options(parser)


def command(args: argparse.Namespace) -> int:
    many.check_ray_options(args)
    answering.read_prompt(args)
    args.output = None if args.output == "-" else Path(args.output)
    if args.output and args.output.suffix.lower() not in (".jsonl", ".ndjson", ".csv", ".parquet"):
        args.usage_error("OUT is a .jsonl file, a .csv file, a .parquet file or - for stdout")
    if args.prune and not args.output:
        args.usage_error("--prune needs a file as OUT")
    if args.output and not args.output.absolute().parent.is_dir():
        raise mtmd.Error(f"{args.output}: cannot write: no such folder")

    from mtmd.chat.messages import conversation
    from mtmd.jobs.ask_task import GenerationTask, WholeDocumentOpener, print_answers, run_ask_job

    messages = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    conversation(messages := [*messages, {"role": "user", "content": args.prompt}], [b"an item"])
    asked, loader = answering.reply_options(args), answering.chat_loader(args, parallel=args.parallel)
    job = many.new_job(args, args.inputs, _kinds(args, loader))
    if not job.inputs:
        return 1
    if args.whole:
        job.opener = WholeDocumentOpener(**vars(job.opener))
    question = GenerationTask(
        whole_pages=(args.pages or "all") if args.whole else None,
        loader=loader,
        fps=args.video_fps,
        sound=args.sound,
        messages=messages,
        options=asked,
        inherit_srgb=args.to_srgb is None,
    )
    collect_garbage_again()
    tally = (
        run_ask_job(job, question, args.output, should_prune=args.prune)
        if args.output
        else print_answers(job, question)
    )
    if cut_short := tally.truncated_count:
        note(f'warning: {cut_short} cut short (finish_reason "length"); a higher -n or -c asks those again')
    many.warn_of_unreached(tally.unreachable_count)
    return many.end(args, job, *[f"{tally.pruned_count} forgotten"] * args.prune)


def _kinds(args: argparse.Namespace, loader: "ChatLoader") -> Collection[str]:
    from mtmd.chat.loading import open_paired_tower

    tower = (
        (args.model or args.mmproj)
        and many.has_folder(args.inputs)
        and open_paired_tower(loader, loader.text())
    )
    return {
        *(many.kinds_for(loader.build_preprocessor(tower)) if tower else many.SEEN),
        *["sound"] * bool(args.speech_model),
    }
