"""A GGUF model's tokenizer and chat template."""

import ctypes
import warnings
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import llama_cpp

from mtmd.generation.backends.llama_runtime import ModelLifetime

_NO_TOKEN = -1
_SPECIAL_ATTRIBUTES = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN


class LlamaTokenizer:
    """Implements `Tokenizer` with the vocabulary in a GGUF file."""

    def __init__(self, model: Any, lifetime: ModelLifetime) -> None:
        self._lifetime = lifetime
        self._vocab: Any = llama_cpp.llama_model_get_vocab(model)
        self.size = llama_cpp.llama_vocab_n_tokens(self._vocab)
        template = llama_cpp.llama_model_chat_template(model, None)
        self.template = template.decode(errors="replace") if template else None
        self.special = {
            self.detokenize([token])
            for token in range(self.size)
            if llama_cpp.llama_vocab_get_attr(self._vocab, token) & _SPECIAL_ATTRIBUTES
        }
        bos, eos = llama_cpp.llama_vocab_bos(self._vocab), llama_cpp.llama_vocab_eos(self._vocab)
        self.start = bos if llama_cpp.llama_vocab_get_add_bos(self._vocab) and bos != _NO_TOKEN else None
        self.template_variables = {
            name: "" if token == _NO_TOKEN else self.detokenize([token])
            for name, token in (("bos_token", bos), ("eos_token", eos))
        }

    @cached_property
    def grammar_tokenizer(self) -> Any:
        from llguidance.llamacpp import lltokenizer_from_vocab

        eos_ids = [token for token in range(self.size) if self.is_eos(token)]
        with self._lifetime.acquire(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return lltokenizer_from_vocab(self._vocab, eos_token=eos_ids)

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        data = text.encode()
        capacity = 4 * len(data) + 4  # a space can become the three bytes of U+2581
        tokens = (llama_cpp.llama_token * capacity)()
        with self._lifetime.acquire():
            count = llama_cpp.llama_tokenize(self._vocab, data, len(data), tokens, capacity, False, special)
        return list(tokens[:count])

    def detokenize(self, tokens: Sequence[int]) -> str:
        with self._lifetime.acquire():
            return b"".join(map(self._get_token_bytes, tokens)).decode(errors="replace")

    def is_eos(self, token: int) -> bool:
        with self._lifetime.acquire():
            return bool(llama_cpp.llama_vocab_is_eog(self._vocab, token))

    def _get_token_bytes(self, token: int, capacity: int = 64) -> bytes:
        buffer = ctypes.create_string_buffer(capacity)
        size = llama_cpp.llama_token_to_piece(self._vocab, token, buffer, capacity, 0, True)
        return buffer.raw[:size] if size >= 0 else self._get_token_bytes(token, -size)


def list_builtin_templates() -> list[str]:
    """Return the names of llama.cpp's built-in chat templates."""
    names: Any = (ctypes.c_char_p * 256)()
    return [name.decode() for name in names[: llama_cpp.llama_chat_builtin_templates(names, len(names))]]


def apply_builtin_template(
    name: str, messages: list[dict[str, Any]], add_generation_prompt: bool, **_: Any
) -> str:
    """Render `messages` with the built-in chat template `name`. Each content must be a string."""
    turns: Any = [(message["role"].encode(), message["content"].encode()) for message in messages]
    chat: Any = (llama_cpp.llama_chat_message * len(turns))(*turns)
    apply: Any = partial(
        llama_cpp.llama_chat_apply_template, name.encode(), chat, len(turns), add_generation_prompt
    )
    text = ctypes.create_string_buffer(apply(None, 0))
    apply(text, len(text))
    return text.raw.decode()
