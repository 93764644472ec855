"""Turn pictures into the embeddings that a language model reads.

The names in `__all__` are the public interface. Every submodule is internal.
"""

import importlib
from itertools import chain
from typing import TYPE_CHECKING

from mtmd.errors import CheckpointError as CheckpointError
from mtmd.errors import Error as Error
from mtmd.errors import MediaError as MediaError
from mtmd.errors import PromptError as PromptError

if TYPE_CHECKING:
    from mtmd.chat.chat import Chat as Chat
    from mtmd.chat.loading import load_chat as load_chat
    from mtmd.chat.reply import Reply as Reply
    from mtmd.chat.reply import Stream as Stream
    from mtmd.checkpoint.loading.loader import load as load
    from mtmd.checkpoint.loading.trainable import load_model as load_model
    from mtmd.embedding import Embedding as Embedding
    from mtmd.encoding.encoder import Encoder as Encoder
    from mtmd.index.stored import open_embeddings as open_embeddings
    from mtmd.integrations.accelerate import accelerate as accelerate
    from mtmd.integrations.handover import expand_prompt as expand_prompt
    from mtmd.integrations.handover import to_sglang as to_sglang
    from mtmd.integrations.handover import to_transformers as to_transformers
    from mtmd.integrations.handover import to_vllm as to_vllm
    from mtmd.integrations.handover import to_vllm_part as to_vllm_part
    from mtmd.jobs.local_ray import local_ray as local_ray
    from mtmd.jobs.stage import AskStage as AskStage
    from mtmd.jobs.stage import EncodeStage as EncodeStage
    from mtmd.media.audio import Audio as Audio
    from mtmd.media.pages import Page as Page
    from mtmd.media.pages import pages as pages
    from mtmd.media.reader import read_image as read_image
    from mtmd.media.video import Video as Video
    from mtmd.models.vision.features import Features as Features
    from mtmd.preprocess.patches import Patches as Patches
    from mtmd.tasks.ocr.ocr import Ocr as Ocr
    from mtmd.tasks.ocr.ocr import OcrPage as OcrPage
    from mtmd.tasks.ocr.ocr import load_ocr as load_ocr
    from mtmd.tasks.retrieval.retriever import Retriever as Retriever
    from mtmd.tasks.retrieval.retriever import load_retriever as load_retriever
    from mtmd.tasks.transcription.transcriber import Transcriber as Transcriber
    from mtmd.tasks.transcription.transcriber import load_transcriber as load_transcriber
    from mtmd.types import Grid as Grid

__version__ = "0.4.0"

# The names load from these modules on first use, because torch takes a second to import.
_HOMES = {
    "jobs.local_ray": ["local_ray"],
    "jobs.stage": ["AskStage", "EncodeStage"],
    "chat.chat": ["Chat"],
    "chat.loading": ["load_chat"],
    "chat.reply": ["Reply", "Stream"],
    "embedding": ["Embedding"],
    "encoding.encoder": ["Encoder"],
    "index.stored": ["open_embeddings"],
    "integrations.accelerate": ["accelerate"],
    "integrations.handover": ["expand_prompt", "to_sglang", "to_transformers", "to_vllm", "to_vllm_part"],
    "checkpoint.loading.loader": ["load"],
    "checkpoint.loading.trainable": ["load_model"],
    "media.audio": ["Audio"],
    "media.pages": ["Page", "pages"],
    "media.reader": ["read_image"],
    "media.video": ["Video"],
    "models.vision.features": ["Features"],
    "tasks.ocr.ocr": ["Ocr", "OcrPage", "load_ocr"],
    "preprocess.patches": ["Patches"],
    "tasks.retrieval.retriever": ["Retriever", "load_retriever"],
    "tasks.transcription.transcriber": ["Transcriber", "load_transcriber"],
    "types": ["Grid"],
}

if not TYPE_CHECKING:
    __all__ = sorted(chain(["CheckpointError", "Error", "MediaError", "PromptError"], *_HOMES.values()))

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"mtmd.{home}"), name)
        raise AttributeError(f"module 'mtmd' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
