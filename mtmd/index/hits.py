"""What an index finds: the best items for a query, groups of alike ones, and each item's best label."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mtmd.errors import MediaError
from mtmd.files import exists
from mtmd.index.copies import copies
from mtmd.index.index import Index
from mtmd.index.places import get_page, path_in
from mtmd.index.words import FullTextIndex
from mtmd.jobs.journal.inputs import canonicalize_path
from mtmd.tasks.retrieval.vectors import find_components, iter_ranked

USUAL_THRESHOLD = 0.9


class Hit(NamedTuple):
    number: int
    name: str
    score: float
    path: str
    """The file, from any working directory, or its URL."""
    page: int | None = None
    seconds: float | None = None
    """Where a video fits best."""
    snippet: str | None = None

    @property
    def place(self) -> str:
        return self.path if self.page is None else f"{self.path}#page={self.page}"

    def as_json(self) -> dict[str, object]:
        keys = self._asdict() | {"number": None, "score": round(self.score, 6)}
        return {key: value for key, value in keys.items() if value is not None}


@dataclass(frozen=True)
class IndexSearcher:
    """An index, or its part whose files lie `under` a folder."""

    index: Index
    under: Path | None = None

    def __post_init__(self) -> None:
        if self.under and not self.under.is_dir():
            raise MediaError(f"{self.under}: no such folder")

    def nearest(self, vector: Tensor, k: int, *, sentence: str = "", threshold: float = -1) -> list[Hit]:
        """Return the `k` best hits, best first. A video scores as its best moment, or as a whole."""
        if not len(numbers := self._numbers()):
            return []
        index, words = self.index, FullTextIndex(self.index.folder)
        moments, owners = index.moments.compute_cosines(vector), index.owners
        scores = index.vectors.compute_cosines(vector).scatter_reduce_(0, owners, moments, "amax")
        worded = self._lift_by_words(scores, numbers, sentence, k)
        ranked = iter_ranked(scores[numbers], k)
        kept = ((int(numbers[at]), score) for at, score in ranked)
        hits = islice(takewhile(lambda hit: hit.score >= threshold, self._hits(kept, set())), k)

        def described(hit: Hit) -> Hit:
            if hit.number in worded:
                return hit._replace(snippet=words.snippet(int(index.text_ids[hit.number]), sentence))
            if seconds := index.entry(hit.number).get("moments"):
                return hit._replace(seconds=seconds[int(moments[owners == hit.number].argmax())])
            return hit

        return list(map(described, hits))

    def similar(self, threshold: float = USUAL_THRESHOLD) -> list[list[Hit]]:
        """Return the groups of items whose cosines reach a threshold, directly or through each other."""
        if not 0 < threshold <= 1:
            raise MediaError(f"the threshold is a cosine, above 0 and at most 1, not {threshold}")
        unit = self.index.vectors.gather_normalized(numbers := self._numbers())

        def alike(rows: slice, columns: slice) -> Tensor | None:
            cosines, least = unit[rows] @ unit[columns].T, threshold - 1e-5  # its own may round below 1
            return cosines >= least if cosines.max() >= least else None

        return self._groups([numbers[group].tolist() for group in find_components(len(unit), alike)])

    def copies(self, progress: bool | None = None) -> list[list[Hit]]:
        """Return the groups of copies. Each starts with the file to keep."""
        self.index.warm_up()  # which refuses a folder of tokens before any file is read
        return self._groups(copies(self.index, self._numbers().tolist(), progress))

    def labelled(self, labels: Tensor) -> Iterator[tuple[int, Hit]]:
        """Yield each item with the row of `labels` that is nearest."""
        if len(numbers := self._numbers().tolist()):
            cosines = torch.stack([self.index.vectors.compute_cosines(label)[numbers] for label in labels])
            best = cosines.max(0)
            hits = self._hits(zip(numbers, best.values.tolist(), strict=True))
            yield from zip(best.indices.tolist(), hits, strict=True)

    def _lift_by_words(self, scores: Tensor, numbers: Tensor, sentence: str, k: int) -> set[int]:
        """Merge two rankings in turns: the n-th page by its words goes just ahead of the n-th item by cosine.

        A page with half of the words goes twice as far down, and so on.
        """
        text_ids, pages = self.index.text_ids, defaultdict[int, list[int]](list)
        matches = FullTextIndex(self.index.folder).matches(sentence) if sentence and text_ids.any() else []
        wanted = torch.tensor([match.text_id for match in matches], dtype=torch.int64)
        found = numbers[torch.isin(text_ids[numbers], wanted)]
        for number, text_id in zip(found.tolist(), text_ids[found].tolist(), strict=True):
            pages[text_id].append(number)
        ranked = ((number, match.share) for match in matches for number in pages[match.text_id])
        peers = scores[numbers].topk(min(len(numbers), 2 * k)).values.tolist()
        for rank, (number, share) in enumerate(islice(ranked, k), 1):
            peer = peers[min(math.ceil(rank / share), len(peers)) - 1]
            scores[number] = max(float(scores[number]), peer + 1e-6)
        return set(found.tolist())

    def _numbers(self) -> Tensor:
        index = self.index
        if self.under is None:
            return torch.arange(len(index.names))
        real, typed = (os.path.join(spell(self.under), "") for spell in (os.path.realpath, os.path.abspath))  # noqa: PTH118

        def is_under(name: str, place: str) -> bool:
            """A link in the folder may lead out of it."""
            seems_inside = os.path.abspath(name).startswith(typed)  # noqa: PTH100
            return place.startswith(real) or (seems_inside and canonicalize_path(name) == place)

        items = enumerate(zip(index.names, index.places(), strict=True))
        return torch.tensor([number for number, item in items if is_under(*item)], dtype=torch.int64)

    def _groups(self, groups: list[list[int]]) -> list[list[Hit]]:
        """Put the largest group first. A score is the cosine to its group's first."""
        members, seen = torch.tensor([n for group in groups for n in group], dtype=torch.int64), set[object]()
        units = self.index.vectors.gather_normalized(members).split(list(map(len, groups)))
        found = list[list[Hit]]()
        for group, unit in sorted(zip(groups, units, strict=False), key=lambda each: min(each[0])):
            cosines = (unit @ unit[0]).clamp(-1, 1).tolist()
            found.append(list(self._hits(zip(group, cosines, strict=True), seen)))
        return sorted((group for group in found if len(group) > 1), key=len, reverse=True)

    def _hits(self, scores: Iterable[tuple[int, float]], seen: set[object] | None = None) -> Iterator[Hit]:
        """With `seen`, a file and a link to it are one hit."""
        for number, score in scores:
            entry = self.index.entry(number)
            hit = Hit(number, entry["name"], score, path_in(entry, self.index.home), get_page(entry))
            if seen is None:
                yield hit
            elif (item := (_identify_file(hit.path), entry.get("digest"), hit.page)) not in seen:
                seen.add(item)
                yield hit


def _identify_file(path: str) -> object:
    return Path(path).stat()[1:3] if exists(path) else path
