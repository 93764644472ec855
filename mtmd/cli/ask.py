"""`mtmd-cli`: a question about pictures in, the answer out."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Sequence

import mtmd
from mtmd.cli import answering, options
from mtmd.cli.running import note, run
from mtmd.errors import MediaError
from mtmd.files import MEDIA_ENDINGS, SOUND_ENDINGS, exists, short_name

_FILE_NAME = re.compile(
    rf"(-|https?://\S+|\S+\.({MEDIA_ENDINGS}|{SOUND_ENDINGS}|npy|safetensors))(#page=\d+)?", re.IGNORECASE
)
_PATH = re.compile(r"(data:|file:|[.~]*/).*|.*\.[a-z]\w{1,4}(#page=\d+)?", re.IGNORECASE | re.DOTALL)
_FEW = 4  # more are counted from their headers before any is decoded
_EXAMPLES = """examples:
  mtmd-cli cat.png "What animal is this?"
  mtmd-cli -m MiMo-V2.5.gguf --mmproj mmproj.gguf --image a.png,b.png -p "Compare them."
"""


class _VideoPath(str):
    """A path that came with --video."""


class _SoundPath(str):
    """A path that came with --audio."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = options.new_parser(
        "mtmd-cli",
        "Ask a vision-language model about pictures, documents, video and sound. With no prompt, chat.",
        _EXAMPLES,
    )
    parser.add_argument(
        "inputs", nargs="*", metavar="MEDIA ... PROMPT", help="files, URLs or - for stdin, then the question"
    )
    answering.add_prompt_options(parser, "the question, in which <__media__> places a picture")
    for flag, kind in (
        ("--image", str),
        ("--video", _VideoPath),
        ("--audio", _SoundPath),
    ):  # one list, to keep their order
        parser.add_argument(
            flag,
            dest="image",
            type=kind,
            action="append",
            default=[],
            metavar="FILE",
            help="repeated, or a comma list",
        )
    answering.add_model_options(parser)
    answering.add_reply_options(parser)
    answering.add_schema_option(parser)
    options.add_tower_options(parser)
    options.add_media_options(parser)
    answering.add_sound_options(parser)
    parser.set_defaults(usage_error=parser.error)
    args = parser.parse_intermixed_args(parser.normalize_arguments(sys.argv[1:] if argv is None else argv))
    answering.resolve_model_flags(args)
    with options.apply_process_flags(args):
        return run(lambda: _ask(args), quiet=args.quiet)


def split_inputs(args: argparse.Namespace) -> tuple[list[str], str | None]:
    """Return the media and the prompt. A mistyped file name must not pass for a prompt."""
    paths, prompt = list(args.inputs), args.prompt
    words = [
        at for at, given in enumerate(paths) if not (exists(given) or _is_a_name(given, paths[at + 1 :]))
    ]
    if prompt is not None or not words:
        return paths + _listed(args.image), prompt
    span = slice(words[0], words[-1] + 1)
    if len(quoted := [at for at in words if " " in paths[at]]) == 1:  # so the others are files
        words, span = quoted, slice(quoted[0], quoted[0] + 1)
    if len(paths[span]) > len(words) or len(quoted) > 1:
        args.usage_error('put the question in quotes, after the files: mtmd-cli cat.jpg "What is this?"')
    prompt, is_usual = " ".join(paths[span]), span.start == len(paths) - 1
    del paths[span]
    if not is_usual and not args.quiet:
        note(f'taking "{prompt}" as the question')
    return paths + _listed(args.image), prompt


def _is_a_name(given: str, later: list[str]) -> bool:
    """A sentence may end in any dotted word, but where more follows, hardly in a picture's name."""
    if " " in given:
        return bool(later and _FILE_NAME.fullmatch(given.split()[-1] if given.strip() else ""))
    return bool(_FILE_NAME.fullmatch(given) or (_PATH.fullmatch(given) and (later or "/" in given)))


def _listed(values: list[str]) -> list[str]:
    """Split comma lists. A file that exists wins, and a URL keeps its own commas."""

    def split(value: str) -> list[str]:
        if exists(value) or value.startswith("data:"):
            return [value]
        paths: list[str] = []
        for piece in value.split(","):
            if paths and "://" in paths[-1] and "://" not in piece and not exists(piece):
                paths[-1] += f",{piece}"
            else:
                paths.append(piece)
        return paths

    return [type(value)(path) for value in values for path in split(value)]


def _ask(args: argparse.Namespace) -> int:
    from mtmd.chat.loading import refuse_too_many
    from mtmd.cli import typed
    from mtmd.embedding import Embedding

    answering.read_prompt(args)
    paths, prompt = split_inputs(args)
    if prompt is None and any(map(typed.is_stdin, paths)):
        args.usage_error("- needs a prompt, since a chat would read its messages from stdin too")
    for folder in filter(os.path.isdir, paths):
        advice = (
            f"for an answer about each file, run: mtmd ask {shlex.quote(folder)} -p PROMPT -o answers.jsonl"
        )
        raise MediaError(f"{folder}: this is a directory; {advice}")
    asked, opener = answering.reply_options(args), options.opener(args, paths)
    media = [
        item
        for path in paths
        for item in opener.read(
            path, as_video=isinstance(path, _VideoPath), as_sound=isinstance(path, _SoundPath)
        )
    ]
    loader = answering.chat_loader(args, parallel=1)
    # What is quick to refuse does not wait for the models to load.
    if len(media) > _FEW:
        unencoded = [item for item in media if not isinstance(item, Embedding)]
        refuse_too_many(loader, unencoded, options.budget(args))
    for item in media[:_FEW]:
        opener.check(item)
    chat = mtmd.load_chat(**vars(loader))
    messages = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    if prompt is None:
        from mtmd.cli.interactive import Conversation

        return Conversation(chat, args, opener, messages, media).run(short_name(str(loader.source)))
    messages.append({"role": "user", "content": prompt})
    has_warned = typed.warn_of_unread_stdin()
    answering.print_answer(stream := chat.stream(messages, media, **asked), quiet=args.quiet)
    if not has_warned:  # its writer may have been slow
        typed.warn_of_unread_stdin()
    if args.json_schema is not None and stream.reply.finish_reason != "stop":
        note("error: the JSON was cut short; raise -n or -c, or bound the schema's strings and arrays")
        return 1
    if args.grammar is not None and stream.reply.finish_reason != "stop":
        note("error: the answer was truncated before the grammar ended; raise -n or -c, or bound the grammar")
        return 1
    return 0
