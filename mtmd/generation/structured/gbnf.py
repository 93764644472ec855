"""Translate llama.cpp's GBNF to llguidance's Lark dialect.

llguidance's own converter changes the language: it emits multi-character lexemes, which its lexer matches
greedily and without backtracking. Here a regular grammar is one lexeme, and any other has one per character.
"""

import re
from graphlib import CycleError, TopologicalSorter

from mtmd.errors import PromptError

_CHARACTER = r"""(?:\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[-trn\\"\[\]])|[^\\])"""
_TOKEN = re.compile(
    rf"""(?P<space>\s+|\#[^\r\n]*)
    |(?P<definition>[\w-]+)[ \t]*::=
    |(?P<reference>[\w-]+)
    |"(?P<literal>(?:(?!"){_CHARACTER})*)"
    |\[(?P<character_class>(?:(?!\]){_CHARACTER})*)\]
    |(?P<token>!?<\[[\d,-]+\]>|<[^<>\[\s]+>)
    |(?P<repetition>[*+?]|\{{\s*\d+\s*(?:,\s*\d*\s*)?\}})
    |(?P<operator>[()|.])
    |(?P<invalid>[\s\S])""",
    re.VERBOSE | re.ASCII,
)
_ESCAPES = {r"\t": "\t", r"\r": "\r", r"\n": "\n"}
_EMPTY = '""'

type _Rule = list[tuple[str, str]]
"""The kind and the text of each token in a rule's body."""


def convert_gbnf(gbnf: str, *, mask_tokens: bool = False) -> str:
    """Return the Lark grammar. `mask_tokens` replaces references to model tokens, to compile without one."""
    rules = _parse_rules(gbnf)
    references = {name: {text for kind, text in rule if kind == "reference"} for name, rule in rules.items()}
    for name in sorted({"root"}.union(*references.values()) - rules.keys()):
        raise PromptError(f"the rule {name} is not defined")
    is_regular = all(kind != "token" for rule in rules.values() for kind, _ in rule)
    try:
        TopologicalSorter(references).prepare()
    except CycleError:
        is_regular = False
    symbols = {name: f"{'RULE' if is_regular else 'rule'}_{index}" for index, name in enumerate(rules)}
    lines = [f"{symbols[name]}: {_convert_rule(name, rules[name], symbols, mask_tokens)}" for name in rules]
    return "\n".join([f"start: {symbols['root']}", *lines])


def _parse_rules(gbnf: str) -> dict[str, _Rule]:
    rules: dict[str, _Rule] = {}
    rule = None
    for match in _TOKEN.finditer(gbnf):
        kind = str(match.lastgroup)
        if kind == "space":
            continue
        if kind == "definition":
            rule = rules[match[kind]] = []
        elif kind == "invalid" or rule is None:
            line_number = gbnf.count("\n", 0, match.start()) + 1
            raise PromptError(f"invalid GBNF on line {line_number}, at {gbnf[match.start() :][:30]!r}")
        else:
            rule.append((kind, match[kind]))
    return rules


def _convert_rule(name: str, rule: _Rule, symbols: dict[str, str], mask_tokens: bool) -> str:
    groups: list[list[list[str]]] = [[[]]]  # the open groups, their alternatives, and the items of each
    for kind, text in rule:
        items = groups[-1][-1]
        match kind, text:
            case "reference", _:
                items.append(symbols[text])
            case "literal", _:
                characters = [f"/{_escape_character(each)}/" for each in re.findall(_CHARACTER, text)]
                items.append(_join_alternatives([characters]))
            case "character_class", _:
                items.append(_convert_character_class(text))
            case "token", _:
                items.append("/./" if mask_tokens else text.replace("!<[", "<[^"))
            case "repetition", _ if items:
                items[-1] = f"({items[-1]}{''.join(text.split())})"
            case "operator", ".":
                items.append("/(?s:.)/")
            case "operator", "|":
                groups[-1].append([])
            case "operator", "(":
                groups.append([[]])
            case "operator", ")" if len(groups) > 1:
                group = _join_alternatives(groups.pop())
                groups[-1][-1].append(group)
            case _:
                raise PromptError(f"unexpected {text!r} in the rule {name}")
    if len(groups) > 1:
        raise PromptError(f"unclosed '(' in the rule {name}")
    return _join_alternatives(groups[0])


def _join_alternatives(alternatives: list[list[str]]) -> str:
    return f"({' | '.join(' '.join(items) or _EMPTY for items in alternatives)})"


def _convert_character_class(body: str) -> str:
    negation = "^" if body.startswith("^") else ""
    ranges = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", body.removeprefix("^"))
    members = ("-".join(map(_escape_character, filter(None, bounds))) for bounds in ranges)
    return f"/[{negation}{''.join(members)}]/"


def _escape_character(character: str) -> str:
    """Spell a GBNF character or escape sequence as a code point, which no regex syntax can misread."""
    is_hexadecimal = len(character) > 2
    code_point = int(character[2:], 16) if is_hexadecimal else ord(_ESCAPES.get(character, character[-1]))
    return rf"\x{{{code_point:x}}}"
