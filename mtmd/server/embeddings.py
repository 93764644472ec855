"""OpenAI's embeddings route: sentences, pictures and videos as a retriever's unit vectors."""

import asyncio
import base64
import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor
from torch.nn import functional

from mtmd.embedding import Embedding
from mtmd.files import MEDIA_ENDINGS
from mtmd.input_warnings import collect_input_warnings
from mtmd.server.media import MediaReader
from mtmd.server.refusals import Refusal, build_warnings_field, invalid, not_offered
from mtmd.server.schema import (
    FilePart,
    ImagePart,
    ProcessorOptions,
    Request,
    Strict,
    TextPart,
    VideoPart,
    unknown_among,
)
from mtmd.server.service import Service
from mtmd.tasks.retrieval.embedding_model import TEXT_BATCH_SIZE, EmbeddingModel

_MOST_INPUTS, _MOST_CHARACTERS = 2048, 2**20
# Other servers take a picture as bare base64, and no sentence has so long a word. Python's `str` adds b''.
_BARE_FILE = re.compile(
    r"(?:b')?(?P<digits>(?=.{0,75}[A-Z])(?=.{0,75}[a-z])[\w+/-]{60}[\w+/=\r\n-]*)'?", re.ASCII
)
_MEDIA_URL = re.compile(rf"https?://\S+\.({MEDIA_ENDINGS})(\?\S*)?", re.IGNORECASE)
_ELSEWHERE = {
    "pages": "put it in the file's part",
    "messages": "send the parts as input",
    "instruction": "put it in the text",
}
_PICTURE_AS_JSON = re.compile(r'\{\s*"image"\s*:')


class _TokensPart(Strict):
    """A sentence in OpenAI's own tokens, which is how LangChain sends it."""

    type: Literal["tokens"]
    tokens: Annotated[list[int], Field(min_length=1, max_length=_MOST_CHARACTERS // 4, fail_fast=True)]


def _as_part(given: object) -> object:
    if isinstance(given, dict) and "type" not in given:  # as Jina takes them
        if given.keys() not in ({"image"}, {"text"}):
            raise ValueError(
                "an input is a string, a part with a type, or an object with one of text and image"
            )
        [(kind, content)] = given.items()
        if kind == "text":
            return {"type": "text", "text": content}
        return {"type": "image_url", "image_url": _as_url(content) if isinstance(content, str) else content}
    if not isinstance(given, str):
        return {"type": "tokens", "tokens": given} if isinstance(given, list) else given
    if not re.match(r"data:([\w.+-]+/[\w.+-]+)?[;,]", url := _as_url(given), re.IGNORECASE):
        return {"type": "text", "text": given}
    kind = "video_url" if url[:11].lower() == "data:video/" else "image_url"
    return {"type": kind, kind: url}


def _as_url(text: str) -> str:
    bare = _BARE_FILE.fullmatch(text := text.strip())
    return f"data:;base64,{bare['digits']}" if bare else text


def _as_list(given: object) -> object:
    is_many = isinstance(given, list) and not (given and isinstance(given[0], int))
    return given if is_many else [given]


_Input = Annotated[
    TextPart | ImagePart | VideoPart | FilePart | _TokensPart,
    Field(discriminator="type"),
    BeforeValidator(_as_part),
]


_Given = str | list[int] | TextPart | ImagePart | VideoPart | FilePart


class EmbeddingsRequest(Request):
    input: Annotated[
        list[_Input],
        Field(min_length=1, max_length=_MOST_INPUTS, fail_fast=True),
        BeforeValidator(_as_list, json_schema_input_type=_Given | list[_Given]),
    ]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    image_max_tokens: Annotated[int, Field(ge=1)] | None = None
    mm_processor_kwargs: ProcessorOptions | None = None


async def embeddings(service: Service, request: EmbeddingsRequest, body_bytes: int) -> dict[str, Any]:
    if (space := service.space) is None:
        message = "this server has no model for search; ask its operator for --retriever"
        raise Refusal(404, "model_not_found", message)
    _check_dimensions(request.dimensions, space)
    for name, advice in _ELSEWHERE.items():
        if request.others.get(name):
            raise not_offered(name, advice)
    parts = dict(enumerate(request.input))
    shown = {
        number: part for number, part in parts.items() if isinstance(part, ImagePart | VideoPart | FilePart)
    }
    texts = await asyncio.to_thread(_texts, request)
    if texts:  # its first use may download it, which must not hold up the other models
        await asyncio.to_thread(space.load_text)
    reader = MediaReader(service, request.image_max_tokens, body_bytes, space, request.mm_processor_kwargs)
    opened = {number: await reader.open(part) for number, part in shown.items()}
    values, losses = await reader.encode(), reader.losses + unknown_among(request.model_extra)
    tokens = sum(item.key.layout.tokens for item in reader.media)
    vectors: dict[int, dict[int | None, Tensor]] = {}
    for number, items in opened.items():
        encoded = {
            page: Embedding(values[item.key], item.key.layout, space.name) for page, item in items.items()
        }
        vectors[number] = {
            p: (await service.compute(partial(space.pool_embedding, e))).values[0] for p, e in encoded.items()
        }

    def sentences(numbers: list[int]) -> int:
        with collect_input_warnings() as cut:
            made = space.encode_text([texts[number] for number in numbers])
        vectors.update((number, {None: vector}) for number, vector in zip(numbers, made.vectors, strict=True))
        losses.extend(cut)
        return made.tokens

    for start in range(0, len(texts), TEXT_BATCH_SIZE):  # other requests get turns between
        tokens += await service.compute(partial(sentences, list(texts)[start : start + TEXT_BATCH_SIZE]))
    data = await service.read(_data, [vectors[number] for number in parts], request)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": space.name, "usage": usage} | build_warnings_field(
        losses
    )


def _check_dimensions(wanted: int | None, space: EmbeddingModel) -> None:
    if wanted not in (None, space.width) and not (space.is_matryoshka and wanted and wanted < space.width):
        most = "at most " if space.is_matryoshka else ""
        raise invalid(f"{space.name}'s vectors have {most}{space.width} dimensions", "dimensions")


def _texts(request: EmbeddingsRequest) -> dict[int, str]:
    texts = {
        number: part.text if isinstance(part, TextPart) else _spelled(part.tokens, request.model)
        for number, part in enumerate(request.input)
        if isinstance(part, TextPart | _TokensPart)
    }
    for number, text in texts.items():
        if not 0 < len(text) <= _MOST_CHARACTERS:
            raise invalid(f"input {number} must have from 1 to {_MOST_CHARACTERS:,} characters", "input")
        if _MEDIA_URL.fullmatch(text.strip()):
            raise invalid(f"input {number} is a file's address; send it in an image_url part", "input")
        if _PICTURE_AS_JSON.match(text):
            advice = "send it as a data URL, which starts data:image/png;base64,"
            raise invalid(f"input {number} is a picture; {advice}", "input")
    return texts


def _spelled(tokens: list[int], model: str | None) -> str:
    """Decode OpenAI's tokens, with the encoding that LangChain would choose."""
    try:
        import tiktoken

        try:
            encoding = tiktoken.encoding_for_model(model or "")
        except KeyError:
            encoding = tiktoken.get_encoding("cl100k_base")
        return encoding.decode(tokens)
    except Exception as error:  # no tiktoken, no way to its table, or numbers that are not its tokens
        advice = "send strings; in LangChain, set check_embedding_ctx_length=False"
        raise invalid(f"these tokens cannot be read; {advice}", "input") from error


def _data(inputs: Sequence[dict[int | None, Tensor]], request: EmbeddingsRequest) -> list[dict[str, Any]]:
    """Clients expect one vector an input, so a document gets its pages' mean, with theirs beside it."""

    def written(vector: Tensor) -> str | list[float]:
        vector = functional.normalize(vector[: request.dimensions], dim=0)
        if request.encoding_format == "base64":
            return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
        return vector.tolist()

    data: list[dict[str, Any]] = []
    for number, vectors in enumerate(inputs):
        mean = torch.stack([*vectors.values()]).mean(0)
        data.append({"object": "embedding", "index": number, "embedding": written(mean)})
        if None not in vectors:
            data[-1]["pages"] = [{"page": p, "embedding": written(v)} for p, v in vectors.items()]
    return data
