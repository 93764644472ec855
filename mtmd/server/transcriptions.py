"""OpenAI's route for speech as text."""

from typing import Annotated, Literal

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.responses import JSONResponse

from mtmd.media.audio import Audio
from mtmd.media.source import named
from mtmd.server.refusals import Refusal, build_warning_headers, build_warnings_field, invalid, not_offered
from mtmd.server.schema import unknown_among
from mtmd.server.service import Service
from mtmd.tasks.transcription.transcriber import iter_transcription_steps
from mtmd.tasks.transcription.transcript import Transcript, format_transcript

_ONLY = {
    "stream": "false",
    "timestamp_granularities[]": "segment",
    "chunking_strategy": "auto",
    "include[]": "",
}


class TranscriptionForm(BaseModel):
    """The fields of a multipart form."""

    model_config = ConfigDict(extra="allow")

    file: Annotated[bytes, Field(json_schema_extra={"format": "binary"})]
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0


async def transcribe(service: Service, http: Request) -> Response:
    if service.transcriber is None:
        raise Refusal(
            404, "model_not_found", "this server has no speech model; ask its operator for --speech-model"
        )
    async with http.form(max_files=1) as form:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise invalid("send the sound as the file of a multipart form", "file")
        for name, idle in _ONLY.items():
            if any(str(value).lower() != idle for value in form.getlist(name)):
                raise not_offered(name, idle and f"it takes {idle}")
        fields = {name: value for name, value in form.items() if name not in _ONLY}
        request = TranscriptionForm.model_validate(fields | {"file": await upload.read()})
    if request.temperature:
        raise not_offered("temperature", "it takes 0, and raises that itself for a window that fails")
    audio, transcript = Audio(named(request.file, (upload.filename or "the file")[:200])), Transcript()
    losses = await service.compute_in_steps(
        iter_transcription_steps(service.transcriber, audio, request.language, request.prompt, transcript)
    )
    losses += tuple(unknown_among(request.model_extra))
    if request.response_format in ("text", "srt", "vtt"):
        if request.response_format == "text":
            body = f"{transcript.text}\n"
        else:
            body = "".join(format_transcript(transcript, request.response_format))
        return Response(body, headers=build_warning_headers(losses), media_type="text/plain")
    answer = {"text": transcript.text} | build_warnings_field(losses)
    if request.response_format == "verbose_json":
        segments = [{"id": number} | segment._asdict() for number, segment in enumerate(transcript)]
        answer |= {
            "language": transcript.language or "",
            "duration": transcript.duration,
            "segments": segments,
        }
    return JSONResponse(answer)
