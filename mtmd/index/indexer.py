"""What a folder keeps of an item beside its values: its sketch, its words and its moments."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import tee
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from mtmd.embedding import Embedding
from mtmd.errors import Error, caught, or_raise
from mtmd.index import words
from mtmd.index.embedder import Embedder
from mtmd.media import pdf
from mtmd.media.audio import Audio
from mtmd.media.failures import explaining
from mtmd.media.pages import Page, whereabouts
from mtmd.media.previews import SKETCH_SIDE, preview, sketch
from mtmd.media.reader import Picture
from mtmd.media.shots import shots
from mtmd.media.source import name_of
from mtmd.media.video import Video, open_clip
from mtmd.preprocess.preprocessor import Media
from mtmd.progress import progress_bar
from mtmd.tasks.retrieval.embedding_model import EmbeddingModel


class Details(NamedTuple):
    sketch: bytes = b""
    text: str = ""
    seconds: tuple[float, ...] = ()
    moments: Tensor | None = None
    """A vector for each of those seconds."""


class Indexed(NamedTuple):
    embedding: Embedding
    details: Details


@dataclass(frozen=True, kw_only=True)
class Indexer(Embedder):
    """An embedder as a job's work."""

    for_matrix: bool = False

    @property
    def is_for_search(self) -> bool:
        return bool(self.pooling) and not self.for_matrix

    def iter_results(self, medias: Iterable[Media | Error]) -> Iterator[Indexed | Error]:
        sketches = self._sketch_what_is_decoded() if self.is_for_search else {}
        ours, theirs = tee(medias)
        embeddings = self.embeddings(theirs)

        def indexed(media: Picture | Video | Audio) -> Indexed:
            embedding = or_raise(next(embeddings))
            return Indexed(embedding, self.details(media, sketches.pop(name_of(media), None)))

        return caught(indexed, ours)

    def details(self, media: Picture | Video | Audio, sketched: bytes | None = None) -> Details:
        """Only a video needs the model."""
        if not self.is_for_search or isinstance(media, Audio) or self.lazy_model.config.is_for_sound:
            return Details()
        found = Details(sketched or sketch(preview(media, self.loader.get_read_options(), 16 * SKETCH_SIDE)))
        if isinstance(media, Video):
            return self._with_moments(found, media)
        if isinstance(media, Page) and (source := whereabouts(media))[1] == "pdf":
            with explaining(media.name, "document"):
                return found._replace(text=words.searchable(pdf.plain_text(source[0], source[2])))
        return found

    def _with_moments(self, details: Details, video: Video) -> Details:
        clip, seconds = open_clip(video, self.loader.get_read_options()), list[float]()
        with progress_bar("watching", clip.timeline.duration, self.loader.progress) as bar:

            def frames() -> Iterator[Image.Image]:
                for second, frame in shots(clip):
                    seconds.append(round(second, 6))
                    bar.update(second - bar.n)
                    yield frame

            vectors = [or_raise(result).values for result in self.embeddings(frames())]
        return details._replace(seconds=tuple(seconds), moments=torch.cat(vectors))

    def _sketch_what_is_decoded(self) -> dict[str, bytes]:
        """Return where the sketches will gather, by name. Decoding twice would cost a photo a sixth more."""
        sketches = dict[str, bytes]()

        def watch(source: Picture, picture: Image.Image) -> None:
            if not isinstance(source, Image.Image):
                sketches[name_of(source)] = sketch(picture)

        pipeline = self.loaded.pipeline if isinstance(self.loaded, EmbeddingModel) else self.loaded
        pipeline.preprocessor = replace(pipeline.preprocessor, watcher=watch)
        return sketches
