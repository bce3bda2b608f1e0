"""OpenAI's transcription route, which takes a sound file in a multipart form."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from functools import partial

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.core.errors import RequestError, TooSlow
from whimbrel.core.logs import request_logger
from whimbrel.frontend.job import Job
from whimbrel.media.transcript import ResponseFormat, Transcript
from whimbrel.server.body import Body
from whimbrel.server.errors import ApiError
from whimbrel.server.exchange import cancel_on_disconnect, read_body
from whimbrel.server.limits import MAX_SOUND_SECONDS, QUICK_SOUND_SECONDS
from whimbrel.server.models import Models
from whimbrel.server.service import Service

_MAX_FIELDS = 32
_PIECE = 2**16  # bytes of a form that are parsed before streams get their turn
_GRANULARITIES = ("timestamp_granularities[]", "timestamp_granularities")


class TranscriptionBody(Body, kw_only=True):
    """The form's fields other than the file. All their values are strings."""

    neutral = {"stream": "false"}  # noqa: RUF012

    language: str | None = None
    prompt: str | None = None
    response_format: ResponseFormat = "json"
    temperature: str = "0"


async def transcribe(models: Models, request: Request) -> Response:
    data, body = await _read_form(request)
    async with models.using(models.find(body.model), request.receive) as service:
        return await _transcribe(service, request, data, body)


async def _transcribe(
    service: Service, request: Request, data: bytes, body: TranscriptionBody
) -> Response:
    service.check_model(body.model)
    try:
        temperature = float(body.temperature)
    except ValueError:
        raise RequestError("temperature must be a number", "temperature") from None

    async def decode(turn: asyncio.Lock, seconds: float) -> tuple[Transcript, Iterator[Job]]:
        async with turn:
            if await request.is_disconnected():
                raise ApiError(499, "the client has left")
            return await asyncio.to_thread(
                service.frontend.prepare_transcription,
                data,
                language=body.language or None,
                prompt=body.prompt,
                temperature=temperature,
                decoding_seconds=seconds,
            )

    # Only trying shows what a file costs. A slow one starts again, where no quick one waits for it.
    run = service.shared.memory_queue.run
    try:
        decoded = await run(partial(decode, service.shared.quick_sounds, QUICK_SOUND_SECONDS))
    except TooSlow:
        decoded = None  # the error holds the samples so far, until this block ends
    slowly = partial(decode, service.shared.slow_sounds, MAX_SOUND_SECONDS)
    transcript, jobs = decoded or await run(slowly)
    await _run(service, request, jobs)
    fields = {"path": request.scope["path"], "audio_seconds": transcript.duration}
    extra = {"fields": fields | {"status": 200}}
    request_logger.info("%s: %.1f s of audio", *fields.values(), extra=extra)
    media_type = "application/json" if body.response_format.endswith("json") else "text/plain"
    return Response(transcript.render(body.response_format), media_type=media_type)


async def _run(service: Service, request: Request, jobs: Iterator[Job]) -> None:
    while job := await asyncio.to_thread(next, jobs, None):
        with service.running(job) as handle, cancel_on_disconnect(handle, request.receive):
            await handle.finished()


async def _read_form(request: Request) -> tuple[bytes, TranscriptionBody]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("the body must be multipart/form-data, with the audio as file", "file")
    whole = await read_body(request)

    async def pieces() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(whole), _PIECE):
            yield whole[start : start + _PIECE]
            await asyncio.sleep(0)

    try:
        parser = MultiPartParser(request.headers, pieces(), max_files=1, max_fields=_MAX_FIELDS)
        form = await parser.parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise RequestError(f"the form cannot be read: {error!s:.200}") from None
    fields = {name: value for name, value in form.items() if name not in _GRANULARITIES}
    if not isinstance(file := fields.pop("file", None), UploadFile):
        raise RequestError("file is required, as an upload", "file")
    data = await file.read()
    await file.close()
    if any(value != "segment" for name in _GRANULARITIES for value in form.getlist(name)):
        message = "timestamp_granularities takes only segment: word timestamps are not supported"
        raise RequestError(message, "timestamp_granularities")
    return data, TranscriptionBody.read(fields)
