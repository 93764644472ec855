"""argparse, with a guess at what a mistyped flag or command was meant to be."""

import argparse
import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any, NoReturn

from mtmd.files import exists

_BAD_CHOICE = re.compile(r"argument (.+): invalid choice: '(.*)' \(choose from (.+)\)", re.DOTALL)


def nearest(word: str, known: Iterable[str]) -> str:
    """Return the end of a message, or nothing."""
    known = list(known)
    longer = [each for each in known if len(word.strip("-/")) > 1 and each.startswith(word)]
    shorter = [each for each in known if len(each) > 4 and word.startswith(each)]
    guesses = longer[:3] or get_close_matches(word.lower(), known, 1, 0.7) or shorter[:1]
    return f"; did you mean {' or '.join(guesses)}?" if guesses else ""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.suggest_on_error = False  # Python 3.15's default changes the message that `error` parses

    def error(self, message: str) -> NoReturn:
        if found := _BAD_CHOICE.fullmatch(message):
            message += nearest(found[2], (choice.strip("'") for choice in found[3].split(", ")))
            if found[1] == "COMMAND" and exists(found[2]):
                message += "; to ask about a file, use mtmd-cli"
        super().error(message)

    def normalize_arguments(self, arguments: Iterable[str]) -> list[str]:
        """Reject unknown flags, and return `arguments` in a form that argparse cannot split or expand.

        It runs before parsing, or a mistyped --output would be reported as a missing one.
        """
        actions, normalized = self._option_string_actions, list[str]()
        remaining = iter(arguments)
        for argument in remaining:
            if argument == "--":
                return [*normalized, argument, *remaining]
            flag, equals, value = argument.partition("=")
            previous_action = actions.get(normalized[-1]) if normalized else None
            if not re.match(r"--?[a-zA-Z]", flag):
                normalized.append(argument)
            elif " " in flag and previous_action and previous_action.nargs is None:
                normalized[-1] += f"={argument}"  # a value, such as a prompt that starts with a dash
            elif (known_flag := flag.replace("_", "-")) in actions:  # llama.cpp accepts --top_k
                normalized.append(known_flag + equals + value)
            elif self._has_attached_value(argument):
                normalized.append(f"{argument[:2]}={argument[2:]}")
            elif " " in flag and flag[:2] not in actions:  # argparse treats it as a positional
                normalized.append(argument)
            else:
                self.error(f"unrecognized arguments: {flag}{_suggest_flag(flag, actions)}")
        return normalized

    def _has_attached_value(self, argument: str) -> bool:
        """Accept -n5 or -oout.npy, but nothing that can be read as another flag, such as -ngl99 or -fit."""
        actions = self._option_string_actions
        if argument[:2] not in actions or actions[argument[:2]].nargs == 0:
            return False
        if any(len(flag) > 2 and argument.startswith(flag) for flag in actions):
            return False
        return not re.fullmatch(r"[a-z][a-z\d_-]*", argument[2:].partition("=")[0])


def _suggest_flag(flag: str, known_flags: Collection[str]) -> str:
    """Suggest only another spelling of `flag`: a flag that merely shares a word has a different meaning."""
    if not flag.startswith("--"):
        return f"; did you mean -{flag}?" if f"-{flag}" in known_flags else ""
    typos = get_close_matches(flag[2:].lower(), [known[2:] for known in known_flags], 3, 0.8)
    candidates = [f"--{typo}" for typo in typos if abs(len(typo) + 2 - len(flag)) <= 1]
    if not flag.startswith("--no-"):  # --no-mmproj is not short for --no-mmproj-offload
        candidates += [known for known in known_flags if len(flag) > 3 and known.startswith(flag)]
    candidates += [
        known for known in known_flags if flag.startswith(known) and flag.removeprefix(known).isalpha()
    ]
    return nearest(flag, [known for known in dict.fromkeys(candidates) if known in known_flags])
