"""`mtmd transcribe`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mtmd.cli import answering, many, options
from mtmd.cli.running import collect_garbage_again, note, one_line
from mtmd.errors import MediaError, or_raise
from mtmd.tasks.transcription.transcript import TRANSCRIPT_FORMATS

if TYPE_CHECKING:
    from mtmd.jobs.transcription_task import TranscriptionTask

SUMMARY = "write down the speech in recordings and videos, as text or subtitles"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, a URL, a folder, or - for one file on stdin")
    add(
        "-o",
        "--output",
        metavar="OUT",
        help="x.txt, x.srt, x.vtt, or a folder for a file an input (default: stdout)",
    )
    add("-m", "--model", help="a Whisper: a safetensors folder or a hub name (default: openai/whisper-base)")
    add("-l", "--language", metavar="CODE", help="such as en (default: that of the first words)")
    add("-p", "--prompt", default="", metavar="TEXT", help="names and terms, spelled as they should be")
    add("--format", choices=TRANSCRIPT_FORMATS, help="for stdout or a folder (default: txt)")
    add("--no-timestamps", action="store_true", help="leave the times out of a text")
    options.add_tower_options(parser, sets_the_model=False)
    parser.set_defaults(**options.NO_MEDIA_OPTIONS, ray=None)


def command(args: argparse.Namespace) -> int:
    is_folder = many.output_or_stdout(args)
    ending = args.output.suffix[1:].lower() if args.output and not is_folder else None
    if ending not in (None, *([args.format] if args.format else TRANSCRIPT_FORMATS)):
        args.usage_error(
            f"OUT is a .{args.format or 'txt, .srt or .vtt'} file or a folder; end a new folder's name with /"
        )
    form, is_one = ending or args.format or "txt", len(args.inputs) == 1 and not Path(args.inputs[0]).is_dir()
    if not (is_one or is_folder) and (args.output or form != "txt"):
        args.usage_error("several inputs need a folder as OUT; end a new folder's name with /")
    if args.output and "-" in args.inputs:
        args.usage_error("what comes on stdin is written to stdout; leave out -o")

    from mtmd.jobs.transcription_task import TranscriptionTask, run_transcription_job
    from mtmd.tasks.transcription.transcriber import SpeechLoader

    loader = SpeechLoader(args.model, **options.load_options(args))
    work = TranscriptionTask(
        loader=loader,
        format=form,
        language=args.language,
        prompt=args.prompt,
        timestamps=not args.no_timestamps,
    )
    collect_garbage_again()
    if not args.output:
        return _print_all(args, work, names_each=not is_one)
    if not (job := many.new_job(args, args.inputs, kinds={"sound", "video"})).inputs:
        return 1
    run_transcription_job(job, work, args.output, is_directory=is_folder)
    return many.end(args, job)


def _print_all(args: argparse.Namespace, work: "TranscriptionTask", *, names_each: bool) -> int:
    from mtmd.jobs.listing import FileLister

    opener, code = options.opener(args, args.inputs), 0
    for given in args.inputs:
        for file in (
            [given] if given in opener.contents else FileLister({"sound", "video"}).iter_files([given], None)
        ):
            try:
                [(name, audio)] = opener.expand(or_raise(file), as_sound=True)
                opener.check(audio)
                if names_each:
                    print(f"==> {one_line(name)} <==")
                for piece in work.iter_text(audio):
                    answering.print_text(piece)
            except MediaError as error:
                note(f"error: {error}")
                code = 1
    return code
