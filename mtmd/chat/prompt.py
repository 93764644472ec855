"""A conversation as the sequence that a text model reads."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import Any, Literal, NamedTuple, cast

from mtmd.chat.calls import CallFormat, learn_format
from mtmd.chat.escaping import SLOT, Escaper
from mtmd.chat.history import STAND_IN, joined, outlined, rewrites
from mtmd.chat.messages import Message, Slot
from mtmd.chat.template import Template
from mtmd.errors import PromptError
from mtmd.generation.backends.interface import Tokenizer
from mtmd.generation.detokenizer import find_open_tag
from mtmd.generation.tokens import MediaToken, Token
from mtmd.models.families import VLM_FAMILIES
from mtmd.types import MediaKey

Ending = Literal["new turn", "open turn", "closed turn"]
"""What a prompt ends with: the start of the assistant's turn, the last message's words, or its close."""

_CUT_HERE = "f3a1c07e5b9d4e62"  # marks where the last message's words end, whatever the template adds


class MediaSpan(NamedTuple):
    """Adjacent tokens of an embedding, with no text between."""

    media: MediaKey
    offsets: range


class TokenizedPrompt(NamedTuple):
    """A prompt in a form that is cheap to count, however many tokens its media have."""

    pieces: list[list[int] | MediaSpan]
    lead: str
    """The text whose end shows whether the reply starts inside reasoning."""

    @property
    def token_count(self) -> int:
        return sum(len(piece.offsets if isinstance(piece, MediaSpan) else piece) for piece in self.pieces)

    def expand_tokens(self) -> list[Token]:
        tokens: list[Token] = []
        for piece in self.pieces:
            tokens += (
                [MediaToken(piece.media, i, piece.offsets) for i in piece.offsets]
                if isinstance(piece, MediaSpan)
                else piece
            )
        return tokens

    def replace_media(self, keys: Mapping[MediaKey, MediaKey]) -> "TokenizedPrompt":
        """Return the prompt for other media with the same layouts."""
        pieces = [p._replace(media=keys[p.media]) if isinstance(p, MediaSpan) else p for p in self.pieces]
        return self._replace(pieces=pieces)


class PromptBuilder:
    """Renders the chat template, and puts each item's rows and markers in its place."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._template = tokenizer, Template(tokenizer)
        self._escaper = Escaper(tokenizer, (family.placeholder for family in VLM_FAMILIES.values()))
        self._reads_strings = SLOT in self._trial(SLOT)
        self._picture_trial = self._trial([{"type": "image"}])
        # Pixtral's first template looks for a part's words under "content".
        self._text_keys = ["text"]
        if SLOT in self._trial([{"type": "text", "text": "", "content": SLOT}]):
            self._text_keys.append("content")
        # Ministral's template takes reasoning as a part.
        thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": SLOT}]}
        self._reads_thinking_parts = SLOT in self._template.attempt(
            [{"role": "user", "content": "a"}, thought]
        )

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How the template writes a tool call, if it takes tools."""
        return learn_format(self._template, self._content)

    def build(
        self,
        messages: Sequence[Message],
        media: Sequence[MediaKey],
        thinking: bool | None,
        ending: Ending = "new turn",
        tools: Sequence[Any] = (),
    ) -> TokenizedPrompt:
        if ending == "open turn":
            *earlier, last = messages
            # In one part with the words, since a template may put something between parts.
            messages = [*earlier, replace(last, parts=joined([last.parts, [_CUT_HERE]], gap=""))]
        render = partial(self._render, media=media, thinking=thinking, ending=ending, tools=tools)
        messages, lead = self._fitted(messages, render, len(media))
        rendered = render(messages)
        if ending == "open turn":
            rendered, found, _ = rendered.rpartition(_CUT_HERE)
            if not found:
                raise PromptError(
                    "the model's chat template drops the last message, so it cannot be continued"
                )
            if messages[-1].role == "assistant":
                words = "".join(part for part in messages[-1].parts if isinstance(part, str))
                lead = find_open_tag(STAND_IN.split(lead)[-2]) + words.removesuffix(_CUT_HERE)
        text, *texts = rendered.split(SLOT)
        if len(texts) != len(media):
            raise PromptError(f"the model's chat template kept {len(texts)} of the {len(media)} media")
        pieces: list[list[int] | MediaSpan] = []
        numbers, previous = defaultdict[object, Iterator[int]](count), ""
        for key, after in zip(media, texts, strict=True):
            family = VLM_FAMILIES[key.layout.family]
            for part in family.iter_prompt_parts(key.layout, next(numbers[key.layout.is_video])):
                if isinstance(part, str):
                    text += part
                else:
                    pieces += self._escaper.tokenize_after(previous, text), MediaSpan(key, part)
                    text, previous = "", family.pad
            text += after
        pieces.append(self._escaper.tokenize_after(previous, text))
        start = self._tokenizer.start
        if start is not None and cast(list[int], pieces[0])[:1] != [start]:
            pieces.insert(0, [start])
        if not any(pieces):
            raise PromptError("the prompt is empty")
        return TokenizedPrompt(pieces, lead)

    def _fitted(
        self, messages: Sequence[Message], render: Callable[[list[Message]], str], media: int
    ) -> tuple[list[Message], str]:
        """Return the first form that the template keeps whole, and its text with stand-ins for the words."""
        for form in rewrites(messages, self.call_format):
            outline, stand_ins = outlined(form)
            with suppress(PromptError):
                text = render(outline)
                if stand_ins <= set(STAND_IN.findall(text)) and text.count(SLOT) == media:
                    return form, text
        render(form)  # to raise the template's own refusal, if it has one
        raise PromptError("the model's chat template drops a message's words or media; give another one")

    def _render(
        self,
        messages: Sequence[Message],
        media: Sequence[MediaKey],
        thinking: bool | None,
        ending: Ending,
        tools: Sequence[Any],
    ) -> str:
        """Return the templated text, with SLOT for each item of media."""
        placeholders = {
            VLM_FAMILIES[k.layout.family].placeholder for k in media if not k.layout.is_sound_alone
        }
        # A template that knows this family's pictures may space them in its own way.
        places_media = all(self._picture_trial.count(placeholder) == 1 for placeholder in placeholders)
        as_pictures = (
            places_media
            and not key.layout.is_sound_alone
            and (not key.layout.is_video or VLM_FAMILIES[key.layout.family].video_as_images)
            for key in media
        )
        rendered = self._template.render(
            [self._for_template(m, as_pictures) for m in messages],
            thinking,
            opens_turn=ending == "new turn",
            tools=self._escaper.escape_json(tools) if tools and self.call_format else (),
        )
        for placeholder in placeholders:
            rendered = rendered.replace(placeholder, SLOT)
        return rendered

    def _for_template(self, message: Message, as_pictures: Iterator[bool]) -> dict[str, Any]:
        parts = []
        for part in message.parts:
            if not isinstance(part, Slot):
                parts.append(self._text_part(self._escaper.escape(part)))
            else:
                parts.append({"type": "image"} if next(as_pictures) else self._text_part(SLOT))
        fields = self._escaper.escape_json(message.fields)
        if self._reads_thinking_parts and "reasoning_content" in fields:
            parts.insert(0, {"type": "thinking", "thinking": fields.pop("reasoning_content")})
        is_text = all("text" in part for part in parts)
        content = self._content("".join(part["text"] for part in parts)) if is_text else parts
        return {"role": message.role, "content": content, **fields}

    def _content(self, text: str) -> object:
        return text if self._reads_strings else [self._text_part(text)]

    def _text_part(self, text: str) -> dict[str, str]:
        return {"type": "text"} | dict.fromkeys(self._text_keys, text)

    def _trial(self, content: object) -> str:
        return self._template.attempt([{"role": "user", "content": content}])
