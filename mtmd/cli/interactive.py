"""The chat that `mtmd-cli` opens when it has no prompt."""

import argparse
import importlib
import io
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import mtmd
from mtmd.chat.messages import MARKER, Verbatim
from mtmd.cli import typed_paths
from mtmd.cli.answering import print_answer, reply_options
from mtmd.cli.many import kinds_for
from mtmd.cli.parser import nearest
from mtmd.cli.running import note
from mtmd.cli.typed import read_remote_inputs
from mtmd.files import is_url
from mtmd.media.opener import Opener
from mtmd.media.sniff import looks_like_media
from mtmd.media.source import name_of, named, open_source

_ADDING = "/image", "/video", "/audio"
_COMMANDS = *_ADDING, "/clear", "/help", "/quit", "/exit"
_HELP = (
    "/image, /video and /audio take files or a pattern, and then any question. Tab completes a path. "
    "/clear starts again, and /quit leaves."
)


class Conversation:
    """The read-and-answer loop, with the history that a `Chat` does not keep."""

    def __init__(
        self,
        chat: "mtmd.Chat",
        args: argparse.Namespace,
        opener: Opener,
        opening: list[Any],
        media: list[Any],
    ) -> None:
        self._chat, self._args, self._opener, self._opening = chat, args, opener, opening
        self._messages, self._sent_media = list(opening), list[Any]()
        self._new_media = list(map(_as_it_is_now, media))

    def run(self, model: str) -> int:
        _edit_lines()
        _refuse_piped_media()
        note(f"{model} reads {self._kinds_read()}, in a context of {self._chat.context:,} tokens.")
        note(_HELP)
        warned = False
        while True:
            try:
                line = input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "").strip()
            except EOFError:
                return 0
            except KeyboardInterrupt:
                if warned:
                    raise
                print(file=sys.stderr)
                note("To leave, type /quit or press Ctrl-C again.")
                warned = True
                continue
            warned = False
            if line in ("/quit", "/exit"):
                return 0
            try:
                self._handle(line)
            except mtmd.Error as error:
                note(f"error: {error}")
            except KeyboardInterrupt:
                print(flush=True)
                note("stopped")

    def _kinds_read(self) -> str:
        kinds = kinds_for(self._chat.encoder.preprocess) if self._chat.encoder else set()
        seen = ["pictures", "documents", "video"] if "picture" in kinds else []
        heard = ["sound"] if "sound" in kinds else ["speech"] if self._args.speech_model else []
        *others, last = "text", *seen, *heard
        return f"{', '.join(others)} and {last}" if others else "text alone"

    def _handle(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if command in _ADDING and rest:
            paths, question = typed_paths.files_and_question(rest)
            urls = list(filter(is_url, paths))
            opener = replace(self._opener, contents=read_remote_inputs(self._args, urls))
            kinds = {"as_video": command == "/video", "as_sound": command == "/audio"}
            added = [item for path in paths for item in opener.read(path, **kinds)]
            for item in added:
                opener.check(item)
            self._new_media += map(_as_it_is_now, added)
            if question:
                self._answer(question)
            else:
                note(f"{len(self._new_media)} to go with your next message")
        elif line == "/clear":
            self._messages, self._sent_media, self._new_media = list(self._opening), [], []
            note("cleared")
        elif command in _COMMANDS:
            note(_HELP)
        elif command.startswith("/") and command[1:].isalpha():
            note(f"there is no command {command}{nearest(command, _COMMANDS) or '; /help lists them'}")
        elif line:
            if file := typed_paths.leading_file(line):
                note(f"hint: the model sees only the name of {file}; to show it the file, type /image {file}")
            self._answer(line)

    def _answer(self, text: str) -> None:
        media, self._new_media = self._new_media, []  # media that is refused must not block every later turn
        question = {"role": "user", "content": text if MARKER in text else MARKER * len(media) + text}
        stream = self._chat.stream(
            [*self._messages, question], self._sent_media + media, **reply_options(self._args)
        )
        try:
            print_answer(stream, quiet=self._args.quiet)
        except KeyboardInterrupt:
            self._remember(question, media, stream.reply)
            raise
        self._remember(question, media, stream.reply)

    def _remember(self, question: dict[str, str], media: list[Any], reply: "mtmd.Reply") -> None:
        # A marker that the model wrote would ask for media in every later turn.
        answer = {"role": "assistant", "content": Verbatim(reply.text), "reasoning_content": reply.reasoning}
        self._messages += [question, answer]
        self._sent_media += media


def _as_it_is_now(media: Any) -> Any:
    """Keep a picture's bytes: its file may be overwritten for a later turn, as a screenshot's is."""
    if not isinstance(media, str):
        return media
    with open_source(media) as file:
        return named(file.read(), name_of(media))


def _edit_lines() -> None:
    """Give `input` its line editing, history and completion, where Python has them."""
    with suppress(ImportError):
        readline = importlib.import_module("readline")

        def complete(_: str, number: int) -> str | None:
            line = readline.get_line_buffer()[: readline.get_endidx()]
            found = typed_paths.completions(line, _COMMANDS) if line.startswith("/") else []
            return found[number] if number < len(found) else None

        readline.set_completer(complete)
        readline.set_completer_delims(" ")
        readline.parse_and_bind(
            "bind ^I rl_complete" if "libedit" in str(readline.__doc__) else "tab: complete"
        )


def _refuse_piped_media() -> None:
    stream = getattr(sys.stdin, "buffer", None)
    if isinstance(stream, io.BufferedReader) and not stream.isatty():
        head = stream.peek(64)[:64]
        if looks_like_media(head[:16]) or b"\0" in head:
            raise mtmd.MediaError(
                'stdin holds a file, not messages; to ask about it, run mtmd-cli - "PROMPT"'
            )
