"""From messages to a reply in two steps: all that can be rejected, and then the generation."""

import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from torch import Tensor

from mtmd.chat.calls import CallFormat
from mtmd.chat.fitting import budget_advice, tokens_with_markers, too_long
from mtmd.chat.messages import Message
from mtmd.chat.options import ReplyOptions
from mtmd.chat.prompt import PromptBuilder, TokenizedPrompt
from mtmd.chat.reply import Stream
from mtmd.config import Config
from mtmd.errors import PromptError
from mtmd.generation import sequence
from mtmd.generation.backends.interface import TextBackend
from mtmd.generation.detokenizer import IncrementalDetokenizer, find_open_tag
from mtmd.generation.engine import GenerationEngine
from mtmd.generation.logits_processors import CHAT_PROCESSORS
from mtmd.generation.proposer import NgramProposer
from mtmd.generation.structured.constraint import GrammarConstraint
from mtmd.input_warnings import InputWarning
from mtmd.models.families import VLM_FAMILIES
from mtmd.types import MediaKey

_MAX_PREDICTION_LENGTH = 2**18  # characters; the rest goes unused, which costs only time


class ReplyGenerator:
    """The text model's half of a chat. It knows media only by their keys and embeddings."""

    def __init__(self, backend: TextBackend, tower: Config | None) -> None:
        self.backend, self._tower = backend, tower
        self.engine = GenerationEngine(backend, CHAT_PROCESSORS)
        self._builder = PromptBuilder(backend.tokenizer)

    @property
    def call_format(self) -> CallFormat | None:
        return self._builder.call_format

    def build_prompt(
        self,
        messages: Sequence[Message],
        media: Sequence[MediaKey],
        options: ReplyOptions,
        tools: Sequence[Any] = (),
    ) -> TokenizedPrompt:
        """Raise a `PromptError` unless the prompt fits the context."""
        context, vocab_size = self.backend.context, self.backend.tokenizer.size
        if options.logit_bias and (token_id := max(options.logit_bias)) >= vocab_size:
            raise PromptError(f"logit_bias has token ID {token_id}, but the vocabulary size is {vocab_size}")
        prompt = self._builder.build(messages, media, options.thinking, options.ending, tools)
        if prompt.token_count >= context:
            layouts = [key.layout for key in media]
            text_token_count = max(0, prompt.token_count - sum(map(tokens_with_markers, layouts)))
            advice = budget_advice(self._tower, layouts, text_token_count, context) if self._tower else []
            raise too_long(str(prompt.token_count), context, advice)
        for family in {key.layout.family for key in media}:
            if VLM_FAMILIES[family].mrope and not self.backend.mrope_axes:
                warnings.warn(
                    f"{family} was trained with M-RoPE, which this text model lacks, so an image's tokens "
                    "get 1-D positions; use the tower and the text model of one release",
                    stacklevel=3,
                )
        return prompt

    def start_reply(
        self,
        prompt: TokenizedPrompt,
        options: ReplyOptions,
        embeddings: Callable[[], Mapping[MediaKey, Tensor]],
        *,
        use_chunked_prefill: bool = False,
        input_warnings: Sequence[InputWarning] = (),
    ) -> Stream:
        """`embeddings` is called when the first token is requested."""
        tokenizer = self.backend.tokenizer
        request = sequence.Sequence(
            tokens=prompt.expand_tokens(),
            params=options,
            max_new_tokens=min(self.backend.context - prompt.token_count, options.limit),
            is_eos=tokenizer.is_eos,
            use_chunked_prefill=use_chunked_prefill,
        )
        if grammar := options.compiled_grammar:
            may_reason = options.thinking is not False
            request.constraint = GrammarConstraint(
                grammar, tokenizer, find_open_tag(prompt.lead), may_reason=may_reason
            )

        def iter_tokens() -> Generator[int | None, None, None]:
            request.embeddings = embeddings()
            if self.backend.is_batch_invariant:
                request.proposer = NgramProposer(
                    request.tokens, self._tokenize_prediction(options.prediction)
                )
            yield from self.engine.iter_tokens(request)

        continues = options.continue_final_message
        detokenizer = IncrementalDetokenizer(tokenizer, prompt.lead, options.stops, continues=continues)
        return Stream(request, iter_tokens(), detokenizer, tuple(each.worded() for each in input_warnings))

    def _tokenize_prediction(self, prediction: str | None) -> list[int]:
        """It may spell special tokens, since only those that the model itself chooses are kept."""
        text = (prediction or "")[:_MAX_PREDICTION_LENGTH].encode(errors="replace").decode()
        return self.backend.tokenizer.tokenize(text, special=True) if text else []
