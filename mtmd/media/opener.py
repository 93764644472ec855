"""A file's name as media: a picture, a document's pages, a video, sound or a saved embedding."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from mtmd.embedding import Embedding
from mtmd.errors import MediaError
from mtmd.files import split_page
from mtmd.media.audio import Audio, samples_of
from mtmd.media.decoding import MAX_PIXELS, ReadOptions, open_picture
from mtmd.media.failures import explaining
from mtmd.media.pages import pages
from mtmd.media.reader import Picture, is_animation, read
from mtmd.media.sniff import sniff
from mtmd.media.soundtrack import is_sound_alone
from mtmd.media.source import Source, lasting, name_of, named, open_source
from mtmd.media.video import Video, open_clip


@dataclass(frozen=True)
class Opener:
    """The commands' way from a name to what it holds, under the user's choice of pages and frame rate."""

    options: ReadOptions
    select: str | None
    fps: float | None
    contents: Mapping[str, bytes] = field(default_factory=dict)
    """The bytes of names that are not files, such as a URL that a command has fetched."""
    sound: bool | None = None

    def raise_pillow_limit(self) -> None:
        """For a process that is ours: Pillow would refuse what the user has allowed."""
        if self.options.max_pixels > MAX_PIXELS:
            Image.MAX_IMAGE_PIXELS = self.options.max_pixels

    def expand(
        self, path: str, *, as_video: bool = False, as_sound: bool = False
    ) -> list[tuple[str, Picture | Video | Audio]]:
        """Return what a path holds, by name, without decoding it."""
        document, number = split_page(path)
        source: Source = named(self.contents[document], document) if document in self.contents else document
        if number is not None:
            return [(path, page) for page in pages(source, select=number)]
        with explaining(name_of(path)), open_source(source) as file:
            kind = sniff(file, name_of(path))
            if self.fps and kind == "other" and is_animation(open_picture(file, kind, self.options)):
                kind = "video"
            if isinstance(content := lasting(source, file), bytes):  # a pipe can be read only once
                source = named(content, name_of(path))
        if as_sound or (not as_video and (kind == "audio" or (kind == "video" and is_sound_alone(source)))):
            return [(path, Audio(source))]
        if as_video or kind == "video":
            return [(path, Video(source, fps=self.fps, sound=self.sound))]
        if kind == "pdf" or (kind == "tiff" and len(pages(source)) > 1):
            return [(page.name, page) for page in pages(source, select=self.select)]
        return [(path, source)]

    def read(
        self, path: str, *, as_video: bool = False, as_sound: bool = False
    ) -> Sequence[Picture | Video | Audio | Embedding]:
        """Return what a path holds, a saved embedding included, without decoding it."""
        if Path(path).suffix.lower() == ".safetensors":
            return [Embedding.load(self.contents.get(path, path))]
        if Path(path).suffix.lower() == ".npy":
            raise MediaError(f"{path}: bare values do not say how to place them; embed to .safetensors")
        return [media for _, media in self.expand(path, as_video=as_video, as_sound=as_sound)]

    def one(self, path: str) -> Picture | Video | Audio:
        """Return the one item that a path holds, without decoding it."""
        (name, media), *others = self.expand(path)
        if others:
            raise MediaError(f"{path}: it has {1 + len(others)} pages; name one, as in {name}")
        return media

    def check(self, media: object) -> None:
        """Decode now, so that a bad file does not wait for a model to load."""
        if isinstance(media, Video):
            open_clip(media, self.options)
        elif isinstance(media, Audio):
            next(samples_of(media, 16000, 1))
        elif isinstance(media, str | io.BytesIO):
            read(media, self.options)
