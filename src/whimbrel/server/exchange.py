"""One HTTP exchange: reading its body, and sending its reply whole or as a stream."""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from whimbrel.core.logs import request_logger
from whimbrel.core.memory import MIB, reserve
from whimbrel.frontend.handle import Handle
from whimbrel.frontend.job import Delta, Job
from whimbrel.frontend.pricing import reserve_answers
from whimbrel.server.api.adapter import Adapter, BaseAdapter
from whimbrel.server.body import check_size, decode_json
from whimbrel.server.errors import ApiError
from whimbrel.server.limits import MAX_LARGE_INPUTS
from whimbrel.server.models import Models, ServedModel
from whimbrel.server.response_store import hide_ids

T = TypeVar("T")

_SMALL_BODY = 2**12  # bytes: quicker to handle than to hand to a thread
_LARGE_BODY = MIB  # these have threads of their own, so that others never wait behind them
_large_body_threads = ThreadPoolExecutor(MAX_LARGE_INPUTS, "large-body")
_LOGGED_PATH = 100  # characters
_QUIET_SECONDS = 5  # then a keep-alive goes to a stream that is queued, or holds back a tool call
_RELEASE_SECONDS = 1  # between two looks at whether a stream still needs its model
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def json_response(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def error_response(error: ApiError, path: str) -> Response:
    """Log a request that failed, and return its reply."""
    fields = {"path": hide_ids(path[:_LOGGED_PATH]), "status": error.status}
    message = hide_ids(error.message)
    request_logger.info("%s: %d %s", *fields.values(), message, extra={"fields": fields})
    response = json_response(error.shaped_for(path), error.status)
    if error.status == 429:
        response.headers["retry-after"] = "1"
    return response


async def read_body(request: Request) -> bytes:
    """Read the body, reserving memory for the bytes that come and not for those promised."""
    check_size(int(request.headers.get("content-length", 0)))
    pieces, size = [], 0
    try:
        async for piece in request.stream():
            check_size(size := size + len(piece))
            reserve(2 * len(piece), "its body")  # joining copies it
            pieces.append(piece)
        return b"".join(pieces)
    except ClientDisconnect:
        raise ApiError(400, "the body was cut short") from None
    finally:
        pieces.clear()  # a traceback may keep this frame until the collector comes


async def with_body(request: Request, work: Callable[[Any], T]) -> T:
    """Call `work` on the request's JSON, off the event loop unless the body is small."""
    return cast(T, (await JsonBody.read(request, work)).value)


@dataclass
class JsonBody:
    """A request's JSON as `read` converted it, and the bytes that it had."""

    value: Any
    size: int

    @classmethod
    async def read(cls, request: Request, convert: Callable[[Any], object]) -> Self:
        raw = cls(data := await read_body(request), len(data))
        return cls(await raw.apply(lambda text: convert(decode_json(text))), raw.size)

    async def apply(self, work: Callable[[Any], T], *, may_block: bool = False) -> T:
        """Call `work` on the value, off the event loop unless the body is small."""
        if self.size <= _SMALL_BODY and not may_block:
            return work(self.value)
        threads = _large_body_threads if self.size > _LARGE_BODY else None
        run = contextvars.copy_context().run
        return await asyncio.get_running_loop().run_in_executor(threads, run, work, self.value)


async def client_gone(receive: Receive) -> ApiError:
    """Wait for the client of a request whose body has been read to leave."""
    while (await receive())["type"] != "http.disconnect":
        pass
    return ApiError(499, "the client has left")


@contextmanager
def cancel_on_disconnect(handle: Handle, receive: Receive) -> Iterator[None]:
    async def watch() -> None:
        handle.cancel(await client_gone(receive))

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


class GenerationRoute:
    """The ASGI application of one route that runs a job."""

    def __init__(self, models: Models, adapter_type: type[BaseAdapter[Any]]) -> None:
        self._models, self._adapter_type = models, adapter_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._serve(scope, receive, send)
        except Exception as failure:
            response = error_response(ApiError.of(failure), scope["path"])
        if response:
            await response(scope, receive, send)

    async def admit(
        self, asked: Any, receive: Receive
    ) -> tuple[ServedModel, float | None] | Response:
        """The request's model with any `keep_alive`, or its reply if it needs no job."""
        return self._models.find(asked.model), None

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> Response | None:
        arrival = time.perf_counter()
        # Checked first, so that no model loads or leaves for a body that is refused.
        body = await JsonBody.read(Request(scope, receive), self._adapter_type.body_type.read)
        if isinstance(admitted := await self.admit(body.value, receive), Response):
            return admitted
        model, keep_alive = admitted
        async with AsyncExitStack() as use:
            service = await use.enter_async_context(self._models.using(model, receive, keep_alive))
            adapter = await body.apply(
                lambda asked: self._adapter_type(service, asked, arrival),
                may_block=service.processor.images.is_on,  # a short body can name large ones
            )
            response = await _answer(adapter, receive, send, release_model=use.aclose)
        _log_job(scope["path"], adapter.job)
        return response


async def _answer(
    adapter: BaseAdapter[Any],
    receive: Receive,
    send: Send,
    release_model: Callable[[], Awaitable[None]],
) -> Response | None:
    with adapter.service.running(adapter.job) as handle, cancel_on_disconnect(handle, receive):
        if not (isinstance(adapter, Adapter) and adapter.body.stream):
            return Response(await whole_reply(adapter, handle), media_type="application/json")
        await handle.accepted()  # so that a bad grammar still gets its status
        # In a task of its own, or every token would resume each middleware on its way here.
        streaming = asyncio.create_task(_stream(adapter, handle, send))
        try:
            while not (streaming.done() or handle.is_over):
                await asyncio.wait([streaming], timeout=_RELEASE_SECONDS)
            await release_model()  # or a slow reader would keep other models from loading
            await streaming
        finally:
            streaming.cancel()
        return None


async def whole_reply(adapter: BaseAdapter[Any], handle: Handle) -> bytes:
    await handle.finished()

    def write() -> bytes:
        return msgspec.json.encode(adapter.whole(adapter.job.read()))

    reserve_answers(adapter.job, adapter.service.engine.limits.context)
    return await asyncio.to_thread(write) if adapter.has_large_reply else write()


async def _stream(adapter: Adapter[Any], handle: Handle, send: Send) -> None:
    headers = [(b"content-type", adapter.stream_type), *_STREAM_HEADERS]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    job, last_sent, loop = adapter.job, time.monotonic(), asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def wake_reader() -> None:
        nonlocal timer
        handle.wake()
        timer = loop.call_later(_QUIET_SECONDS / 2, wake_reader)

    def write(deltas: list[Delta]) -> bytes:
        return b"".join([event for delta in deltas for event in adapter.events(delta)])

    timer = loop.call_later(_QUIET_SECONDS, wake_reader)
    few, repeats_prompt = adapter.few_tokens, adapter.repeats_prompt
    try:
        async for deltas in handle:
            tokens = 0  # many after an echo, or for a reader that has fallen behind
            for delta in deltas:
                tokens += delta.tokens.stop - delta.tokens.start
                if repeats_prompt and delta.is_first:
                    tokens += len(delta.choice.prompt.tokens)
            data = await asyncio.to_thread(write, deltas) if tokens > few else write(deltas)
            if not job.open:
                data += adapter.last_events()
                break
            if data or time.monotonic() - last_sent > _QUIET_SECONDS:
                last_sent = time.monotonic()
                data = data or adapter.keep_alive()
                await send({"type": "http.response.body", "body": data, "more_body": True})
    except Exception as failure:
        data = adapter.error_event(ApiError.of(failure))
    finally:
        timer.cancel()
    await send({"type": "http.response.body", "body": data})


def _log_job(path: str, job: Job) -> None:
    fields = {
        "path": path,
        "prompt_tokens": job.prompt_tokens,
        "cached_tokens": job.cached_tokens,
        "completion_tokens": job.completion_tokens,
        "seconds": time.perf_counter() - job.arrival,
    }
    line = "%s: %d prompt tokens (%d cached), %d generated in %.2f s%s"
    extra = {"fields": fields | {"status": 200, "cut_off": bool(job.open)}}
    request_logger.info(line, *fields.values(), ", cut off" if job.open else "", extra=extra)
