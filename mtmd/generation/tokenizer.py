"""A safetensors checkpoint's tokenizer and chat template."""

import threading
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from tokenizers import Tokenizer

from mtmd.checkpoint.formats.repository import Repository
from mtmd.checkpoint.formats.safetensors_reader import read_json
from mtmd.errors import CheckpointError, Error, PromptError, brief
from mtmd.generation.tokenizer_files import read_tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class HfTokenizer:
    """Implements `Tokenizer` with a `tokenizers.Tokenizer`, which it takes ownership of."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        named_tokens: dict[str, str],
        template: str | None,
        eos_token_id: int | list[int] | None,
        *,
        has_processor: bool,
    ) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self.template, self.template_variables = template, named_tokens
        self.special = {
            token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special
        }
        bos, eos = (
            tokenizer.token_to_id(named_tokens[name]) if name in named_tokens else None
            for name in ("bos_token", "eos_token")
        )
        empty_text_ids = tokenizer.encode("").ids
        # A text model's Jinja template emits the BOS token itself. A processor adds it if it is missing.
        may_add_bos = has_processor or "{" not in (template or "")
        self.start = bos if may_add_bos and empty_text_ids[:1] == [bos] else None
        self.suffix_tokens: list[int] = [token for token in empty_text_ids if token != bos]
        """The tokens that the tokenizer appends to any text. An embedding model may pool at them."""
        eos_ids = eos, *(eos_token_id if isinstance(eos_token_id, list) else [eos_token_id])
        self._eos_tokens = {token for token in eos_ids if token is not None}

    @cached_property
    def size(self) -> int:
        with self._lock:
            return int(max(self._tokenizer.get_vocab().values())) + 1

    @cached_property
    def grammar_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        try:
            with self._lock:
                serialized = self._tokenizer.to_str()
            return LLTokenizer(serialized, eos_token=sorted(self._eos_tokens))
        except (ValueError, TypeError) as error:
            message = f"this model's tokenizer allows no schemas or log probabilities: {brief(error)}"
            raise PromptError(message) from error

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        with self._lock:
            self._tokenizer.encode_special_tokens = not special
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def is_eos(self, token: int) -> bool:
        return token in self._eos_tokens


def load_tokenizer(repository: Repository) -> HfTokenizer:
    """Load the tokenizer as transformers would, without importing it, or else raise `CheckpointError`."""
    config, tokenizer_config = (
        read_json(repository, f"{name}.json") for name in ("config", "tokenizer_config")
    )
    try:
        tokenizer, named_tokens = read_tokenizer(repository, config, tokenizer_config)
        template = choose_template(repository, _read_tokenizer_template(repository, tokenizer_config))
        eos_ids, has_processor = _read_eos_token_id(repository, config), "vision_config" in config
        return HfTokenizer(tokenizer, named_tokens, template, eos_ids, has_processor=has_processor)
    except Error:
        raise
    except Exception as error:  # `tokenizers` raises the base class
        raise CheckpointError(f"the tokenizer's files are damaged: {brief(error)}") from error


def choose_template(repository: Repository, tokenizer_template: Any) -> str | None:
    """Return the processor's template, or else `tokenizer_template`. Either may be a dict or a list."""
    files = (
        read_json(repository, f"{name}.json", required=False)
        for name in ("chat_template", "processor_config")
    )
    template = next(filter(None, (*(file.get("chat_template") for file in files), tokenizer_template)), None)
    if isinstance(template, list):
        template = {
            str(entry.get("name")): entry.get("template") for entry in template if isinstance(entry, dict)
        }
    if isinstance(template, dict):
        template = template.get("default") or next(iter(template.values()), None)
    return template if isinstance(template, str) else None


def _read_tokenizer_template(repository: Repository, tokenizer_config: dict[str, Any]) -> Any:
    if "chat_template.jinja" in repository.files:
        return repository.fetch("chat_template.jinja").read_text(encoding="utf-8")
    if "additional_chat_templates" in repository.files:
        raise CheckpointError("additional_chat_templates requires transformers")
    return tokenizer_config.get("chat_template")


def _read_eos_token_id(repository: Repository, config: dict[str, Any]) -> int | list[int] | None:
    if "generation_config.json" in repository.files:
        configs = [read_json(repository, "generation_config.json")]
    else:
        configs = [config, config.get("text_config") or {}]
    return next((eos_ids for source in configs if (eos_ids := source.get("eos_token_id")) is not None), None)


def get_backend_tokenizer(tokenizer: Any) -> Tokenizer:
    """Return a transformers tokenizer as a `tokenizers.Tokenizer`."""
    return cast(Tokenizer, getattr(tokenizer, "backend_tokenizer", None) or _PythonTokenizer(tokenizer))


class _PythonTokenizer:
    """Adapts a pure-Python transformers tokenizer to the `tokenizers` methods that `HfTokenizer` calls."""

    encode_special_tokens = False

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.token_to_id = tokenizer, tokenizer.convert_tokens_to_ids
        self.get_added_tokens_decoder = lambda: tokenizer.added_tokens_decoder
        self.no_padding = self.no_truncation = lambda: None

    def encode(self, text: str, add_special_tokens: bool = True) -> SimpleNamespace:
        options = {"split_special_tokens": self.encode_special_tokens, "verbose": False}
        ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, **options)
        return SimpleNamespace(ids=ids)

    def decode(self, tokens: list[int], **options: bool) -> Any:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False, **options)

    def to_str(self) -> str:
        raise ValueError("it has no tokenizer.json")
