"""A text model's declared width and context length, read without the weights, which take minutes to load."""

from mtmd.checkpoint.formats.gguf_reader import read_header
from mtmd.checkpoint.formats.interface import GGUF_ADAPTER_MESSAGE, Settings
from mtmd.checkpoint.formats.location import Location, prefix_errors
from mtmd.checkpoint.formats.safetensors_reader import SafetensorsCheckpoint
from mtmd.errors import CheckpointError, Hint
from mtmd.models.families.qwen3vl import read_deepstack_blocks


def read_declared_width(location: Location) -> int | None:
    with prefix_errors(location.name):
        if not location.is_gguf:
            settings = SafetensorsCheckpoint(location.repository).settings
            width = settings.get("text_config.hidden_size", "hidden_size", default=None)
            deepstack_count = count_deepstack_layers(settings)
        else:
            metadata = read_header(location.fetch_text_gguf(), with_tensors=False).metadata
            architecture = metadata.get("general.architecture")
            if metadata.get("general.type") == "adapter":
                raise CheckpointError(GGUF_ADAPTER_MESSAGE)
            if architecture == "clip":
                hint = Hint("give it as {}, beside its text model", "mmproj")
                raise CheckpointError("this is a vision tower, not a text model", hint)
            width = metadata.get(f"{architecture}.embedding_length")
            deepstack_count = metadata.get(f"{architecture}.n_deepstack_layers", 0)
    return (
        width * (1 + deepstack_count) if isinstance(width, int) and isinstance(deepstack_count, int) else None
    )


def read_declared_context(location: Location) -> int | None:
    with prefix_errors(location.name):
        if location.is_gguf:
            metadata = read_header(location.fetch_text_gguf(), with_tensors=False).metadata
            context = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        else:
            settings = SafetensorsCheckpoint(location.repository).settings
            context = settings.get(
                "text_config.max_position_embeddings", "max_position_embeddings", default=None
            )
    return context if isinstance(context, int) else None


def count_deepstack_layers(settings: Settings) -> int:
    """Count the layers that receive DeepStack features."""
    blocks = read_deepstack_blocks(settings)
    return len(blocks) if isinstance(blocks, tuple) else 0
