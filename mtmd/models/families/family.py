"""The classes that describe a model family."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from torch import nn

from mtmd.checkpoint.formats.interface import Checkpoint
from mtmd.checkpoint.formats.location import Location
from mtmd.checkpoint.formats.safetensors_writer import read_saved_overrides
from mtmd.checkpoint.formats.weight_map import WeightMap
from mtmd.config import Config
from mtmd.errors import CheckpointError
from mtmd.kernels.interface import MinPrecision
from mtmd.layers.blocks import Block
from mtmd.models.families.settings_table import SettingsTable
from mtmd.models.vision.vision_model import VisionModel
from mtmd.preprocess.sound import SoundRule
from mtmd.tasks.markdown.sanitizer import sanitize_markdown
from mtmd.types import Layout

_GGUF_AUDIO_PREFIXES = ("a.", "mm.a.")


def get_default_min_precisions(model: VisionModel) -> dict[nn.Module, MinPrecision]:
    last_layers = (cast(Block, block).mlp.down for block in list(model.tower.blocks)[-1:])
    return {
        # These are a small fraction of the FLOPs, and their errors reach every block or the output directly.
        model.tower.stem: "int16",
        model.projector: "int16",
        # MiMo's last block has outliers near 1e5, so a per-token integer scale would zero the other values.
        **dict.fromkeys(last_layers, "float"),
    }


@dataclass(frozen=True, kw_only=True)
class Family:
    """The data specific to a family of towers: its setting keys and tensor names."""

    name: str
    model_types: tuple[str, ...]
    """The values of `model_type` in config.json."""
    settings: SettingsTable
    weights: Callable[[Config], WeightMap] | None = None
    """Builds a weight map that depends on the config. None means the entry `tensors` of `settings`."""
    prefixes: tuple[str, ...]
    """Safetensors names with these prefixes belong to the tower, and others to the text model."""
    min_precisions: Callable[[VisionModel], Mapping[nn.Module, MinPrecision]] = get_default_min_precisions
    """Returns the modules excluded from int8, each with the minimum precision of its matmuls."""
    detectors: Mapping[str, Callable[[Checkpoint], bool]] = field(default_factory=dict)
    """Maps another family's name to a predicate: is a checkpoint of that family's type in this one?"""

    @property
    def stored_prefixes(self) -> tuple[str, ...]:
        return *self.prefixes, *(f"model.{prefix}" for prefix in self.prefixes)

    def get_weight_map(self, config: Config) -> WeightMap:
        return (
            self.weights(config) if self.weights else cast(WeightMap, self.settings.entries["tensors"].read)
        )

    def read_config(self, checkpoint: Checkpoint) -> Config:
        settings = checkpoint.settings
        if settings.tree is not None and settings.tree.get("preprocessor", {}) is None:
            raise CheckpointError(
                "preprocessor_config.json is missing, which defines image resizing and normalization; "
                "copy it from the original model"
            )
        return self.settings.read(checkpoint, self.name).overridden(read_saved_overrides(settings))

    def list_tower_tensors(self, checkpoint: Checkpoint) -> list[str]:
        if checkpoint.format == "gguf":
            return [name for name in checkpoint.names if not name.startswith(_GGUF_AUDIO_PREFIXES)]
        return [name for name in checkpoint.names if name.startswith(self.stored_prefixes)]


class OcrConfig(NamedTuple):
    """A model's OCR prompt, page size and output converter."""

    prompt: str
    longest_edge: int
    """The length of a page's longer side, in pixels."""
    to_markdown: Callable[[str], str]
    max_side_ratio: float = 1.0
    """The maximum ratio of the shorter side to the longer. A page that exceeds it is resized to fit."""


DEFAULT_OCR_CONFIG = OcrConfig(
    "Transcribe this page as Markdown, in reading order, with tables as tables and formulas in LaTeX. "
    "Write only what is on the page.",
    1600,
    sanitize_markdown,
)


@dataclass(frozen=True, kw_only=True)
class VlmFamily(Family):
    """A tower that feeds a text model, and so has an mmproj format and a prompt format."""

    projector_type: str
    """The value of `clip.projector_type` in GGUF."""
    placeholder: str
    """The text that the chat template emits for an image."""
    pad: str
    """The placeholder token for one embedding vector in other engines."""
    prompt: Callable[[Layout], Sequence[str | int | range]]
    """Returns the placeholder's expansion: text, counts of the next embedding tokens, or token ranges."""
    label: str = ""
    """The text before the expansion, with the item's index in its modality: `{0}` from 0, `{1}` from 1."""
    mrope: int = 0
    """The number of position axes for image tokens in the text model: 3 for M-RoPE, 4 for XD-RoPE."""
    text_embeddings: Mapping[str, str] = field(default_factory=dict)
    """Maps GGUF tensor names to the tokens whose text embeddings llama.cpp requires in an mmproj."""
    has_grid: bool = False
    """Whether M-RoPE and other engines may derive token positions from `image_grid_thw`."""
    video_as_images: bool = False
    """Whether a video is passed to the chat template as images instead of text."""
    ocr: Callable[[Config, Callable[[str], bool]], OcrConfig | None] = lambda *_: None
    """Returns the config of a model trained for OCR. The second argument tests if a text is one token."""
    audio_encoder: "AudioEncoderSpec | None" = None

    def iter_prompt_parts(self, layout: Layout, index: int = 0) -> Iterator[str | range]:
        """Yield the prompt parts of the item at `index`: text, and ranges of its embedding's tokens."""
        yield self.label.format(index, index + 1)
        offset = 0
        for part in self.prompt(layout):
            yield range(offset, offset := offset + part) if isinstance(part, int) else part


@dataclass(frozen=True, kw_only=True)
class AudioFamily(VlmFamily):
    """An audio encoder."""

    def read_config(self, checkpoint: Checkpoint) -> Config:
        return self.settings.read(checkpoint, self.name).overridden(read_saved_overrides(checkpoint.settings))

    def list_tower_tensors(self, checkpoint: Checkpoint) -> list[str]:
        prefixes = _GGUF_AUDIO_PREFIXES if checkpoint.format == "gguf" else self.stored_prefixes
        return [name for name in checkpoint.names if name.startswith(prefixes)]


class AudioEncoderSpec(NamedTuple):
    """An audio encoder that some checkpoints include alongside the vision tower."""

    family: AudioFamily
    feature_extractor: SoundRule
    """The feature extractor, which can count tokens before the encoder is opened."""
    find_checkpoint: Callable[[Location, Checkpoint], Callable[[], Checkpoint] | None]
    """Returns a function that opens the encoder's checkpoint, or None if it is absent."""


@dataclass(frozen=True, kw_only=True)
class TextEncoderSpec:
    """The configuration of the text encoder that was trained with a vision tower."""

    defaults: Mapping[str, int | float | str]
    """Defaults for the `text_config` values that config.json may omit."""
    head: str
    """The stored name of the linear layer that projects the last token to the embedding."""
    head_bias: bool
    prefixes: tuple[str, ...]
    is_causal: bool
    """If false, every text is padded to the maximum length, without a mask, as in training."""


@dataclass(frozen=True, kw_only=True)
class RetrievalFamily(Family):
    """A tower whose head pools an image into one vector."""

    text: TextEncoderSpec | None


def get_gguf_name(checkpoint: Checkpoint) -> str:
    return str(checkpoint.settings.get("general.name", default="")).lower()


def format_timestamp(seconds: float) -> str:
    return "{:02}:{:02}".format(*divmod(int(seconds), 60))
