"""The words on a folder's pages, in SQLite's FTS5. A text's row is its hash, so it follows any renaming."""

import re
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from mtmd.errors import MediaError, brief

FILE = "words.sqlite"
_TOKENIZER = "porter unicode61 remove_diacritics 2"
_MOST_TERMS, _SNIPPET_WORDS, _TEXTS_AT_ONCE = 32, 16, 4096
# Thai, Lao, kana, Chinese and Korean are found by runs of letters, so each letter is stored as a word.
_UNSPACED, _GAP = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"), "\u200b"
_COMMON = "a about an and are as at be by for from has in is it its of on or that the this to was with"


class Match(NamedTuple):
    text_id: int
    share: float
    """Of the words that were asked for."""


def searchable(text: str) -> str:
    """Return a page's text as it is stored, with its ligatures undone, or nothing if it has no words."""
    plain = " ".join(unicodedata.normalize("NFKC", text).encode(errors="replace").decode().split())
    plain = "".join(filter(str.isprintable, plain))
    return _UNSPACED.sub(f"{_GAP}\\g<0>{_GAP}", plain) if re.search(r"\w", plain) else ""


def id_of(text: str) -> int:
    """It has 53 bits, which any reader of JSON keeps."""
    return xxhash.xxh3_64_intdigest(text.encode()) >> 11


class FullTextIndex:
    """Each call has a connection of its own, so that threads can share this."""

    def __init__(self, folder: Path) -> None:
        self._path = folder.absolute() / FILE

    def add(self, texts: Iterable[str]) -> None:
        if rows := sorted((id_of(text), text) for text in texts if text):
            with self._opened("rwc") as database:
                database.execute(
                    f"create virtual table if not exists pages using fts5(text, tokenize='{_TOKENIZER}')"
                )
                database.executemany("insert or replace into pages(rowid, text) values (?, ?)", rows)

    def merge_index(self, other: "FullTextIndex") -> None:
        for ids in batched(sorted(other.ids() - self.ids()), _TEXTS_AT_ONCE):
            found = other._rows("select text from pages where rowid between ? and ?", ids[0], ids[-1])
            self.add(text for (text,) in found)

    def ids(self) -> set[int]:
        return {text_id for (text_id,) in self._rows("select id from pages_docsize")}

    def keep_only(self, wanted: Collection[int]) -> None:
        """Leave no trace of the other texts in the file."""
        if others := self.ids().difference(wanted):
            with self._opened() as database:
                database.executemany("delete from pages where rowid = ?", zip(others))
                database.execute("insert into pages(pages) values ('optimize')")
                database.commit()
                database.execute("vacuum")

    def matches(self, sentence: str) -> list[Match]:
        """Return the texts with any of a sentence's words: those with most first, and then by BM25."""
        if not (terms := _terms(sentence)):
            return []
        counts = Counter(row for term in terms for (row,) in self._rows("select rowid from pages(?)", term))
        ranked = self._rows("select rowid from pages(?) order by rank", " OR ".join(terms))
        matches = (Match(row, counts[row] / len(terms)) for (row,) in ranked if counts[row])
        return sorted(matches, key=lambda match: -match.share)

    def snippet(self, text_id: int, sentence: str) -> str | None:
        query = f"select snippet(pages, 0, '', '', '…', {_SNIPPET_WORDS}) from pages(?) where rowid = ?"
        found = self._rows(query, " OR ".join(_terms(sentence)), text_id)
        return next((text.replace(_GAP, "") for (text,) in found), None)

    def _rows(self, query: str, *values: object) -> list[Any]:
        if not self._path.exists():
            return []
        with self._opened() as database:  # a kill may have come before the table
            has_table = database.execute("select 1 from sqlite_master where name = 'pages'").fetchone()
            return database.execute(query, values).fetchall() if has_table else []

    @contextmanager
    def _opened(self, mode: str = "rw") -> Iterator[sqlite3.Connection]:
        """Even a reader asks to write, so that it can undo what a killed writer began."""
        try:
            database = sqlite3.connect(f"{self._path.as_uri()}?mode={mode}", timeout=60, uri=True)
            with closing(database), database:
                yield database
        except sqlite3.Error as error:
            advice = "if it is damaged, delete it and run mtmd embed again"
            raise MediaError(f"{self._path}: {brief(error)}; {advice}") from error


def _terms(sentence: str) -> list[str]:
    """Quote each word, so that nothing that a user types is FTS5's syntax."""
    words = dict.fromkeys(searchable(word).strip("\"'.,;:!?()") for word in sentence.lower().split())
    telling = [word for word in words if word and word not in _COMMON.split()]
    return ['"{}"'.format(word.replace('"', '""')) for word in telling[:_MOST_TERMS]]
