"""The steps from media to patches, for one model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image

from mtmd.config import Config
from mtmd.errors import MediaError
from mtmd.input_warnings import collect_input_warnings, warn_about_input
from mtmd.media.audio import Audio
from mtmd.media.decoding import ReadOptions
from mtmd.media.reader import Drawing, Picture, Raster, opened
from mtmd.media.source import name_of
from mtmd.media.video import Video, open_clip, sound_of
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.clips import plan_clip
from mtmd.preprocess.items import Item, PictureItem, PixelItem, ReadyItem, SoundItem, VideoItem
from mtmd.preprocess.patches import Patches, check_made_for, with_geometry
from mtmd.preprocess.sound import SoundRule
from mtmd.types import Layout, Size

Media = Picture | Video | Audio | Patches

_DRAFT_MARGIN = 2  # times the size that the tower sees
_BOUNDLESS_SIDE = 2**15  # a PDF page is planned as a picture too large for any budget


class Plan(NamedTuple):
    """Media that has been sized under a budget, and whose pixels are still in its file."""

    layout: Layout
    """From the header. An EXIF turn may yet swap a picture's sides, but not change its token count."""
    open: Callable[[], Item]


@dataclass(frozen=True)
class Preprocessor:
    """An encoder's first half. It holds no weights, so it is cheap to send to another process."""

    config: Config
    options: ReadOptions
    drafts_jpegs: bool = False
    """Whether a large JPEG is shrunk by its decoder, which is much faster and moves a vector a little."""
    watcher: Callable[[Picture, Image.Image], None] | None = None
    """What is shown each picture as it is decoded."""
    ear: tuple[str, SoundRule] | None = None
    """The family and the rule of a second tower, for sound."""

    @property
    def hears(self) -> bool:
        return self.config.is_for_sound or self.ear is not None

    def __call__(
        self, media: Media, *, min_tokens: int | None = None, max_tokens: int | None = None
    ) -> Patches:
        """Return the pixels, positions, orders and window mask that the tower would be given."""
        budget = Budget(min_tokens, max_tokens)
        if isinstance(media, Patches):
            return self._accepted(media, budget)
        if (item := self.decode(media, budget)).layout.sound and self.ear:
            raise MediaError("this model has a second tower for sound, which takes no patches; use encode")
        runs = [run.pixels for run in item.patches()]
        return with_geometry(torch.cat(runs) if len(runs) > 1 else runs[0], item.layout, self.config)

    def open(self, media: Media, budget: Budget) -> Item:
        if isinstance(media, Patches):
            return ReadyItem(media.layout, self.config, self._accepted(media, budget))
        return self.decode(media, budget)

    def decode(self, media: Picture | Video | Audio, budget: Budget) -> PixelItem | SoundItem:
        """Size an item, and decode it if it is a picture."""
        if isinstance(media, Audio):
            return self._open_sound(media, budget)
        if isinstance(media, Video) and self.config.is_for_sound and media.sound is not False:
            item = self._open_sound(sound_of(media), budget)
            warn_about_input(media.name, f"{self.config.family} only hears, so its pictures go unseen")
            return item
        if isinstance(media, Video) and media.sound:
            return self._open_video_with_sound(media, budget)
        if isinstance(media, Video):
            return self._open_video(media, budget)
        return self._open_picture(media, budget)

    def plan(self, media: Media, budget: Budget) -> Plan:
        """Size an item, and leave the decoding for later. A file is then read again."""
        with collect_input_warnings() as early:
            plan = self._plan(media, budget)

        def with_losses() -> Item:
            with collect_input_warnings() as late:
                item = plan.open()
            named = (loss._replace(name=name_of(media)) for loss in early + late)
            return replace(item, losses=tuple(dict.fromkeys(named)))

        return Plan(plan.layout, with_losses)

    def _plan(self, media: Media, budget: Budget) -> Plan:
        if isinstance(media, Patches | Video | Audio):
            item = self.open(media, budget)
            return Plan(item.layout, lambda: item)
        with opened(media, self.options) as found:
            layout = budget.lay_out(self.config, _size_in_header(found, self.config))
        return Plan(layout, partial(self._open_picture, media, budget, layout))

    def _open_picture(self, picture: Picture, budget: Budget, layout: Layout | None = None) -> PictureItem:
        with opened(picture, self.options) as found:
            if isinstance(found, Drawing):
                layout = layout or budget.lay_out(self.config, _size_in_header(found, self.config))
                scales = [pixels / side for pixels, side in zip(layout.main.size, found.points, strict=True)]
                # A thin strip is not drawn huge to fill its tiles.
                image = found.draw(min(max(scales), 2 * min(scales)))
                layout = replace(layout, source_size=Size(*image.size))
            else:
                full_size = None
                if self.drafts_jpegs:
                    layout = layout or budget.lay_out(self.config, found.stored_size)
                    full_size = found.draft(Size(*(_DRAFT_MARGIN * side for side in layout.main.size)))
                image = found.decode()
                size = full_size or Size(*image.size)
                if layout is None or layout.source_size != size:  # EXIF may have turned it
                    layout = budget.lay_out(self.config, size)
        if self.watcher:
            self.watcher(picture, image)
        return PictureItem(layout, self.config, image)

    def _open_video(self, video: Video, budget: Budget) -> VideoItem:
        if (rule := self.config.preprocessing.video) is None:
            raise MediaError(f"{video.name}: {self.config.family} takes no video; pass frames as pictures")
        clip = open_clip(video, self.options)
        indexes, layout = plan_clip(self.config, rule, video, clip, budget)
        return VideoItem(layout, self.config, clip, indexes)

    def _open_sound(self, audio: Audio, budget: Budget) -> SoundItem:
        family, rule = self.ear or (self.config.family, self.config.preprocessing.sizing)
        if not isinstance(rule, SoundRule):
            raise MediaError(f"{audio.name}: this {family} model has no tower for sound")
        layout = Layout(family, Size(1, 1), rule.segments(audio))
        if budget.max_tokens and layout.tokens > budget.max_tokens:
            cause = f"its sound takes {layout.tokens} tokens, and the budget is {budget.max_tokens}"
            raise MediaError(f"{audio.name}: {cause}; cut it into parts, or raise the budget")
        return SoundItem(layout, self.config, audio)

    def _open_video_with_sound(self, video: Video, budget: Budget) -> SoundItem:
        """Sound cannot shrink, so the frames get what it leaves of the budget."""
        sound = self._open_sound(sound_of(video), budget)
        left = budget.max_tokens and max(1, budget.max_tokens - sound.layout.tokens)
        frames = self._open_video(video, replace(budget, max_tokens=left))
        return replace(sound, layout=frames.layout.of(frames.layout.main, *sound.layout.sound), video=frames)

    def _accepted(self, patches: Patches, budget: Budget) -> Patches:
        check_made_for(patches, self.config)
        if budget.max_tokens and patches.layout.tokens > budget.max_tokens:
            raise MediaError(
                f"these patches make {patches.layout.tokens} tokens, over the budget of "
                f"{budget.max_tokens}; give the budget to preprocess"
            )
        return patches


def _size_in_header(found: Raster | Drawing, config: Config) -> Size:
    if isinstance(found, Raster):
        return found.upright_size if config.preprocessing.sizing.minds_turns else found.stored_size
    points = found.points
    return Size(*(max(1, round(side / max(points) * _BOUNDLESS_SIDE)) for side in points))
