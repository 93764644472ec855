"""The chat API."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, tee
from typing import Any, NamedTuple
from uuid import uuid4

from mtmd.chat.hearing import Heard, Hearing, with_speech
from mtmd.chat.messages import Message, Prompt, conversation, slots_of
from mtmd.chat.options import ReplyOptions
from mtmd.chat.prompt import TokenizedPrompt
from mtmd.chat.reply import Reply, Stream, iter_steps, run_in_order
from mtmd.chat.reply_generator import ReplyGenerator
from mtmd.embedding import Embedding
from mtmd.encoding.cache import EmbeddingCache, OpenedMedia, PlannedMedia
from mtmd.encoding.encoder import Encoder, get_pipeline, validate_many_arguments
from mtmd.encoding.pipeline import run_to_completion
from mtmd.errors import Error, PromptError, caught, except_for, or_raise
from mtmd.generation.backends.interface import TextBackend
from mtmd.input_warnings import InputWarning
from mtmd.media.snapshot import snapshot
from mtmd.options import method_takes
from mtmd.preprocess.preprocessor import Media
from mtmd.tasks.transcription.transcriber import Transcriber
from mtmd.types import MediaKey

ChatMedia = Media | Embedding | Sequence[Media | Embedding] | None


@dataclass(frozen=True)
class _Request(ReplyOptions):
    prompt: Prompt
    media: ChatMedia = ()


class _Plan(NamedTuple):
    """A request whose media have been sized, and not yet decoded."""

    messages: list[Message]
    options: ReplyOptions
    sized: list[PlannedMedia]
    keys: list[MediaKey]
    """The placeholders for `sized` in `prompt`."""
    prompt: TokenizedPrompt
    media_indexes: list[int]
    """For each of the request's media, its index in `sized`. Audio that has become text is not there."""
    input_warnings: list[InputWarning]


class Chat:
    """A text model that can see or hear. `mtmd.load_chat` makes one.

    It keeps no history: a reply depends on its arguments alone, and caches only make it faster.
    Replies that are read at once, from threads or in turns, advance together.
    """

    def __init__(
        self, model: TextBackend, encoder: Encoder | None, cache_bytes: int, transcriber: Transcriber | None
    ) -> None:
        self._hearing = Hearing(
            tower_hears=bool(encoder and encoder.preprocess.hears), transcriber=transcriber
        )
        self._encoder, self._reply_generator = (
            encoder,
            ReplyGenerator(model, encoder.config if encoder else None),
        )
        self._media = EmbeddingCache(get_pipeline(encoder) if encoder else None, model.width, cache_bytes)

    @property
    def encoder(self) -> Encoder | None:
        """The vision tower, if there is one."""
        return self._encoder

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._reply_generator.backend.context

    @property
    def text_backend(self) -> str:
        """What runs the text model: "native", "transformers" or "llama.cpp"."""
        return self._reply_generator.backend.name

    @method_takes(_Request)
    def generate(self, request: _Request) -> Reply:
        """Answer a prompt: a string, where `<__media__>` places media, or OpenAI-style messages."""
        stream = self._start_reply(self._plan_reply(request.prompt, request.media, request), {})
        for _ in stream:
            pass
        return stream.reply

    @method_takes(_Request)
    def stream(self, request: _Request) -> Stream:
        """Like `generate`, piece by piece. Bad input raises here, and the models run as it is read."""
        return self._start_reply(self._plan_reply(request.prompt, request.media, request), {})

    def generate_many(
        self, prompt: Prompt, medias: Iterable[Media | Embedding], *, on_error: str = "raise", **options: Any
    ) -> Iterator[Reply | Error]:
        """Ask one prompt about each item, lazily and in order, with `generate`'s options.

        The tower works ahead, and the replies advance together.

        Args:
            on_error: "raise", or "yield" to get a bad item's error in its place.
        """
        validate_many_arguments("generate", medias, on_error, PromptError)
        reply_options, pipeline = ReplyOptions(**options), self._media.pipeline
        slots = slots_of(conversation(prompt, [placeholder := object()]))
        item_index = next(index for index, slot in enumerate(slots) if slot.media is placeholder)
        budget, part = reply_options.budget, slots[item_index].options
        budget = part.applied_to(budget, pipeline.runner.config) if part else budget

        def plan_item(media: Media | Embedding | Error) -> tuple[_Plan, Any]:
            heard = self._transcribe(snapshot(or_raise(media), pipeline.preprocessor.options))
            return self._plan_reply(prompt, [heard], reply_options), heard.media

        def start_item(pair: tuple[tuple[_Plan, Any] | Error, Any]) -> Generator[None, None, Reply]:
            (plan, media), embedding = or_raise(pair[0]), or_raise(pair[1])
            if embedding is media:  # a ready embedding, or audio that has become text
                return iter_steps(self._start_reply(plan, {}))
            # No other request has this embedding, so a unique key saves hashing it.
            opened = OpenedMedia(
                MediaKey(uuid4().hex, embedding.layout), embedding.values, losses=embedding.losses
            )
            return iter_steps(self._start_reply(plan, {plan.media_indexes[item_index]: opened}))

        plans, lookahead = tee(caught(plan_item, medias))
        items = (each if isinstance(each, Error) else each[1] for each in lookahead)
        embeddings = except_for(Embedding | Error | None, partial(pipeline.encode_many, budget=budget), items)
        tasks = caught(start_item, zip(plans, embeddings, strict=True))
        replies = run_in_order(tasks, self._reply_generator.backend.slot_count)
        return replies if on_error == "yield" else map(or_raise, replies)

    def _transcribe(self, media: object) -> Heard:
        return media if isinstance(media, Heard) else run_to_completion(self._hearing.steps(media))

    def _plan_reply(self, prompt: Prompt, media: Any, options: ReplyOptions) -> _Plan:
        """Build the prompt from the media's headers, so that one that is too long decodes nothing."""
        messages = conversation(prompt, media)
        heard = [self._transcribe(slot.media) for slot in slots_of(messages)]
        messages = with_speech(messages, iter(heard))
        sized = [
            self._media.plan_media(slot.media, options.budget, slot.options) for slot in slots_of(messages)
        ]
        keys = [MediaKey(str(index), item.layout) for index, item in enumerate(sized)]
        tokenized = self._reply_generator.build_prompt(messages, keys, options)
        media_indexes = list(accumulate((each.media is not None for each in heard), initial=0))
        input_warnings = [warning for each in heard for warning in each.losses]
        return _Plan(messages, options, sized, keys, tokenized, media_indexes, input_warnings)

    def _start_reply(self, plan: _Plan, encoded: Mapping[int, OpenedMedia]) -> Stream:
        """`encoded` has the media that need no opening, by their index in `plan.sized`."""
        opened = [encoded.get(index) or self._media.open(item) for index, item in enumerate(plan.sized)]
        keys = dict(zip(plan.keys, (item.key for item in opened), strict=True))
        if all(planned.layout == key.layout for planned, key in keys.items()):
            prompt = plan.prompt.replace_media(keys)
        else:  # decoding has found a rotation that the header did not show
            prompt = self._reply_generator.build_prompt(plan.messages, list(keys.values()), plan.options)
        input_warnings = [*plan.input_warnings, *(warning for item in opened for warning in item.losses)]
        get_embeddings = partial(self._media.encode, opened)
        return self._reply_generator.start_reply(
            prompt, plan.options, get_embeddings, input_warnings=input_warnings
        )


def get_reply_generator(chat: Chat) -> ReplyGenerator:
    """Internal: how the server, which encodes media in its own time, reaches the text model."""
    return chat._reply_generator


def hearing_of(chat: Chat) -> Hearing:
    """Internal, likewise."""
    return chat._hearing
