"""Tokenizing texts and embedding them with a CLIP or SigLIP text encoder."""

import string
from collections.abc import Callable, Sequence

import torch
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from torch import Tensor

from mtmd.checkpoint.formats.repository import Repository
from mtmd.checkpoint.formats.safetensors_reader import read_json
from mtmd.errors import CheckpointError, Error, brief
from mtmd.input_warnings import warn_about_input
from mtmd.models.families.family import TextEncoderSpec
from mtmd.models.text.text_encoder import TextEncoder

_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)


class TextTower:
    """Embeds texts in float32, since they need little compute. It is not thread-safe."""

    def __init__(
        self, repository: Repository, rule: TextEncoderSpec, width: int, device: torch.device
    ) -> None:
        try:
            self._rule, (self._encode, self._pad_id) = rule, _load_tokenizer(repository)
            self._model = TextEncoder(repository, rule, width, device)
        except Error:
            raise
        except Exception as error:  # the tokenizers raise many types
            raise CheckpointError(f"its text tower cannot be loaded: {brief(error)}") from error
        self._max_length = self._model.max_length
        # The first SigLIP, whose tokenizer has this name, was trained without punctuation.
        self._drops_punctuation = "spiece.model" in repository.files

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> tuple[Tensor, int]:
        """Return the vectors and the total token count."""
        encoded = [self._tokenize(text) for text in texts]
        length = max(map(len, encoded)) if self._rule.is_causal else self._max_length
        padded = [token_ids + [self._pad_id] * (length - len(token_ids)) for token_ids in encoded]
        pooled_indices = [len(token_ids) - 1 for token_ids in (encoded if self._rule.is_causal else padded)]
        return self._model(torch.tensor(padded), pooled_indices).cpu(), sum(map(len, encoded))

    def _tokenize(self, text: str) -> list[int]:
        *token_ids, eos_id = self._encode(self._normalize_text(text))
        if len(token_ids) >= self._max_length:
            warn_about_input("", f"only the first {self._max_length} tokens of {text[:40]!r}... are used")
        return [*token_ids[: self._max_length - 1], eos_id]

    def _normalize_text(self, text: str) -> str:
        """Lowercase `text` as in training, which SigLIP 2's tokenizer file does not specify."""
        text = text[: 256 * self._max_length].lower()
        return " ".join(text.translate(_DELETE_PUNCTUATION).split()) if self._drops_punctuation else text


def _load_tokenizer(repository: Repository) -> tuple[Callable[[str], list[int]], int]:
    """Return an encoding function and the pad token's id."""
    if "tokenizer.model" in repository.files:  # SigLIP 2's, which loads twenty times as fast as its JSON
        processor = SentencePieceProcessor(str(repository.fetch("tokenizer.model")), add_eos=True)
        return processor.encode, processor.pad_id()
    if "tokenizer.json" not in repository.files:
        if "spiece.model" in repository.files:  # transformers saves only this file for the first SigLIP
            processor = SentencePieceProcessor(str(repository.fetch("spiece.model")), add_eos=True)
            return processor.encode, processor.eos_id()
        raise CheckpointError(
            "embedding text needs the tokenizer and the text tower; save a tuned model with with_text=True"
        )
    tokenizer = Tokenizer.from_file(str(repository.fetch("tokenizer.json")))
    tokenizer.encode_special_tokens = True  # so that "<eos>" in a text is not a special token
    tokenizer.no_padding()
    tokenizer.no_truncation()
    pad_token = read_json(repository, "tokenizer_config.json")["pad_token"]
    pad_id = tokenizer.token_to_id(pad_token["content"] if isinstance(pad_token, dict) else pad_token)
    if pad_id is None:
        raise CheckpointError(f"the tokenizer does not contain its pad_token {pad_token!r:.60}")
    return lambda text: tokenizer.encode(text).ids, pad_id
