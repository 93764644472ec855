"""Pairing a text model with a tower."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import cast

import xxhash

from mtmd.chat.chat import Chat
from mtmd.chat.fitting import budget_advice, too_long
from mtmd.chat.template import compiled, stand_in_template
from mtmd.checkpoint.formats.location import Location, prefix_errors, resolve_location
from mtmd.checkpoint.loading.lazy_model import CheckpointModel
from mtmd.checkpoint.loading.loader import Loader
from mtmd.devices import choose_device
from mtmd.encoding.encoder import Encoder
from mtmd.errors import CheckpointError, Hint
from mtmd.files import StrPath
from mtmd.generation.backends.interface import BackendOptions, TextBackend, Tokenizer, validate_count
from mtmd.generation.backends.loading import open_text_model
from mtmd.generation.backends.model_metadata import read_declared_context, read_declared_width
from mtmd.media.audio import Audio
from mtmd.media.decoding import ReadOptions
from mtmd.models.families import VLM_FAMILIES, has_tower
from mtmd.models.families.family import AudioFamily, VlmFamily
from mtmd.options import RunOptions, takes
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.preprocessor import Media
from mtmd.tasks.transcription.transcriber import SpeechLoader, Transcriber, is_whisper

DEFAULT_MODEL, _DEFAULT_FAMILY = "HuggingFaceTB/SmolVLM-256M-Instruct", "smolvlm"
_USUAL_QUESTION = 128  # tokens
_SAMPLES, _SAMPLE_BYTES = 4096, 4096


@dataclass(frozen=True)
class ChatLoader(Loader, BackendOptions):
    """`load_chat`'s arguments as one value."""

    model: StrPath | None = None
    _: KW_ONLY
    mmproj: StrPath | Encoder | None = None
    mmproj_offload: bool = True
    cache_bytes: int = 2**29
    chat_template: str | None = None
    speech_model: StrPath | Transcriber | None = None

    def __post_init__(self) -> None:
        Loader.__post_init__(self)
        BackendOptions.__post_init__(self)
        validate_count("cache_bytes", self.cache_bytes, minimum=0)
        if not isinstance(self.chat_template, str | None):
            raise CheckpointError(
                f"chat_template must be Jinja text or a name, not {self.chat_template!r:.60}"
            )
        if self.chat_template is not None:
            compiled(self.chat_template)
        if isinstance(self.mmproj, Encoder) and (self.overrides or self.get_read_options() != ReadOptions()):
            raise CheckpointError(
                "with an encoder as mmproj, give overrides, max_image_pixels and to_srgb to load"
            )

    @property
    def source(self) -> StrPath:
        return DEFAULT_MODEL if self.model is None else self.model

    def text(self) -> Location:
        return self.resolve_location(self.source)

    def transcriber(self) -> Transcriber | None:
        if isinstance(self.speech_model, Transcriber | None):
            return self.speech_model
        run = {each.name: getattr(self, each.name) for each in fields(RunOptions)}
        return Transcriber(SpeechLoader(self.speech_model, kernels=self.kernels, **run))


@takes(ChatLoader)
def load_chat(options: ChatLoader) -> Chat:
    """Load a text model with a vision tower. The options not listed here are those of `load`.

    Args:
        model: A text GGUF or a transformers checkpoint, local or on the hub. `org/repo:Q4_K_M` picks
            a GGUF. None is SmolVLM-256M-Instruct.
        mmproj: The tower, as a source or an encoder. None takes the one that comes with `model`.
        text_backend: "native", "transformers", "llama.cpp", or "auto" for the fastest that can run `model`.
        context: The most tokens of a prompt and its reply. None is what the model was trained for.
        gpu_layers: How many layers llama.cpp puts on a GPU. None is all of them.
        revision: A branch, tag or commit of `model` on the hub.
        mmproj_offload: False keeps the tower on the CPU, whatever `device` is.
        cache_bytes: How much memory the embeddings of recent media may take.
        flash_attention: llama.cpp's switch. None leaves the choice to it.
        cache_type_k: The type of llama.cpp's key cache, such as "q8_0". None is "f16".
        cache_type_v: The same for its value cache.
        batch_size: The maximum number of tokens in one call to llama.cpp.
        ubatch_size: The maximum number of tokens that it computes at once.
        load_mode: How it reads the weights: "auto", "none", "mmap", "mlock", "mmap+mlock" or "dio".
        split_mode: How it uses several GPUs: "none", "layer", "row" or "tensor".
        main_gpu: The index of the GPU for `split_mode="none"`.
        tensor_split: Each GPU's proportion of the model.
        tensor_overrides: Buffer types such as "CPU", by a regex for tensor names. The first match applies.
        parallel: How many replies advance together, and how many conversations keep their KV cache.
        chat_template: Jinja text, or a name such as "chatml", in place of the model's own template.
        speech_model: A Whisper, as a source or a transcriber, for a model that cannot hear.
    """
    return chat_of(options)


def chat_of(options: ChatLoader) -> Chat:
    choose_device(options.device)  # a wrong one is refused before any download
    loader = options if options.mmproj_offload else replace(options, device="cpu")
    chosen = loader.prepare_kernels()

    text, mmproj = options.text(), options.mmproj
    if is_whisper(text):
        raise CheckpointError(
            f"{text.name} writes down speech, and cannot chat", Hint("give it as {}", "speech_model")
        )
    _check_adapter(text, mmproj)
    load_text_model, width = open_text_model(text, options), read_declared_width(text)
    tower = mmproj if isinstance(mmproj, Encoder) else open_paired_tower(loader, text)
    if tower is not None and tower.config.head.pools:
        raise CheckpointError(f"a {tower.config.family} tower is for search, and feeds no text model")
    if tower is not None and options.model is None and not tower.config.family.startswith(_DEFAULT_FAMILY):
        raise CheckpointError(
            f"a {tower.config.family} tower needs its own text model", Hint("give it as {}", "model")
        )
    _check_widths(tower, text, width)

    transcriber, text_model = options.transcriber(), load_text_model()
    _check_widths(tower, text, text_model.width)
    logging.getLogger("mtmd").debug(
        "%s: back end %s, context %d", text.name, text_model.name, text_model.context
    )
    if text.is_gguf and isinstance(tower, CheckpointModel):
        _validate_tower_family(tower, text.name, text_model)
    tokenizer = text_model.tokenizer
    # Early GGUFs of chat models have no template. A transformers checkpoint without one is a base model.
    tokenizer.template = (
        options.chat_template
        or tokenizer.template
        or stand_in_template(tokenizer, is_chat_model=text.is_gguf and tower is not None)
    )
    encoder = loader.build_encoder(tower, chosen) if isinstance(tower, CheckpointModel) else tower
    with prefix_errors(text.name):
        return Chat(text_model, encoder, options.cache_bytes, transcriber)


def refuse_too_many(options: ChatLoader, media: Sequence[Media], budget: Budget) -> None:
    """Refuse media that alone overflow the context, from headers, before any model is loaded."""
    text = options.text()
    tower = open_paired_tower(options, text, full_shards=False)
    if tower is None or not (context := options.context or read_declared_context(text)):
        return
    shown = (item for item in media if not isinstance(item, Audio))  # which may become text
    layouts = [options.build_preprocessor(tower).plan(item, budget).layout for item in shown]
    if (tokens := sum(layout.tokens for layout in layouts)) >= context:
        raise too_long(
            f"over {tokens}", context, budget_advice(tower.config, layouts, _USUAL_QUESTION, context)
        )


def fingerprint_of(loader: ChatLoader) -> str:
    """Tell one pair of models from another, wherever their files lie.

    The tower is hashed whole. A text model may be hundreds of gigabytes, so its files are sampled.
    """
    text = loader.text()
    open_text_model(text, loader)  # refuses what cannot run, before its weights are downloaded
    tower, digest = open_paired_tower(loader, text), xxhash.xxh3_64()
    if tower is None:
        raise CheckpointError(
            f"{text.name} has no vision tower to see with", Hint("give one as {}", "mmproj")
        )
    digest.update(tower.compute_fingerprint(loader.progress).encode())
    if text.adapter:
        digest.update(text.adapter.compute_fingerprint())
    with prefix_errors(text.name):
        for path in text.fetch_text_weights():
            with path.open("rb") as file:
                for start in range(0, size := path.stat().st_size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def open_paired_tower(
    loader: ChatLoader, text: Location, *, full_shards: bool = True
) -> CheckpointModel | None:
    if loader.mmproj is not None:  # the revision is the text model's
        own = text.adapter if text.adapter and text.adapter.has_mtmd_names else None
        return loader.open_model(resolve_location(cast(StrPath, loader.mmproj), None).with_adapter(own))
    if text.is_gguf:
        file = text.find_mmproj_file()
        return loader.open_model(replace(text, file=file)) if file else None
    return loader.open_model(text, full_shards=full_shards) if has_tower(text.open_tower()) else None


def _check_adapter(text: Location, mmproj: StrPath | Encoder | None) -> None:
    """Refuse one whose changes to the tower would go unused."""
    if not (text.adapter and text.adapter.modifies_tower):
        return
    if isinstance(mmproj, Encoder) or (mmproj is not None and not text.adapter.has_mtmd_names):
        raise CheckpointError(
            f"the adapter {text.adapter.name} changes the tower of {text.name}, which another would replace",
            Hint("leave out {}", "mmproj"),
        )
    if mmproj is None and text.is_gguf and not text.find_mmproj_file():
        raise CheckpointError(
            f"the adapter {text.adapter.name} is for a tower", Hint("give that as {}", "mmproj")
        )


def _validate_tower_family(tower: CheckpointModel, model_name: str, text_model: TextBackend) -> None:
    """Reject a text model that was trained with another family's tower. A text-only model takes any."""
    family, tokenizer = VLM_FAMILIES[tower.config.family], text_model.tokenizer
    if isinstance(family, AudioFamily):
        return
    cause = None
    if not _has_image_token(tokenizer, family):
        cause = f"it lacks the image token {family.placeholder}"
        vision_families = (other for other in VLM_FAMILIES.values() if not isinstance(other, AudioFamily))
        if not any(_has_image_token(tokenizer, other) for other in vision_families):
            if not family.name.startswith("llava"):  # LLaVA's GGUF files keep the base model's vocabulary
                warnings.warn(f"{model_name} may not be trained for {tower.name}: {cause}", stacklevel=2)
            return
        cause += ", and has that of another family"
    elif (
        text_model.mrope_axes not in (0, family.mrope) and family.name != "minicpm"
    ):  # on Qwen3.5, with M-RoPE
        cause = f"it uses {text_model.mrope_axes}-axis M-RoPE, and that family does not"
    if cause:
        raise CheckpointError(
            f"{model_name} is not the text model of the {family.name} tower {tower.name}: {cause}; "
            "use the tower and the text model of one release"
        )


def _has_image_token(tokenizer: Tokenizer, family: VlmFamily) -> bool:
    """A model knows a family's image token if its vocabulary has it, or its own chat template writes it."""
    return any(
        text in (tokenizer.template or "") or len(tokenizer.tokenize(text, special=True)) == 1
        for text in (family.pad, family.placeholder)
    )


def _check_widths(tower: CheckpointModel | Encoder | None, text: Location, width: int | None) -> None:
    if tower is not None and width is not None and tower.config.embedding_width != width:
        name = tower.name if isinstance(tower, CheckpointModel) else "the encoder"
        raise CheckpointError(
            f"{name} makes embeddings {tower.config.embedding_width} wide, but {text.name} takes {width}; "
            "use the tower and the text model of one release"
        )
