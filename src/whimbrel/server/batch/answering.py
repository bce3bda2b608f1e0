"""Runs a batch's lines through the service, many at a time."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from whimbrel.core.errors import EngineStopped, RequestError
from whimbrel.server.api import ADAPTERS
from whimbrel.server.api.adapter import Adapter
from whimbrel.server.batch.lines import Line
from whimbrel.server.batch.output import Output
from whimbrel.server.body import check_size, decode_json, split_object
from whimbrel.server.errors import ApiError
from whimbrel.server.exchange import whole_reply
from whimbrel.server.limits import MAX_OPEN_ANSWERS
from whimbrel.server.service import Service


async def answer_lines(
    service: Service, lines: list[Line], output: Output, advance: Callable[[], None]
) -> None:
    await service.engine.connect()
    queue = iter([line for line in lines if not line.problem])

    async def work() -> None:
        for line in queue:
            output.write(line, *await _answer(service, line))
            advance()

    # Enough to keep the engine's batch full, and few enough that a kill wastes little.
    workers = [asyncio.create_task(work()) for _ in range(2 * service.engine.capacity.max_num_seqs)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        service.engine.stop()
    # Last, so that the row of a repeated id follows the row of its first use.
    for line in lines:
        if line.problem:
            output.write(line, line.problem)
            advance()


async def _answer(service: Service, line: Line) -> tuple[bytes | ApiError, str]:
    request = split_object(line.text.encode())
    url, body = decode_json(request["url"]), request.get("body", b"null")

    async def attempt() -> bytes:
        check_size(len(body))
        asked = ADAPTERS[url].body_type.read(decode_json(body))
        prepare = partial(ADAPTERS[url], service, asked, time.perf_counter())
        adapter = await asyncio.to_thread(prepare) if service.processor.images.is_on else prepare()
        if isinstance(adapter, Adapter) and adapter.body.stream:
            raise RequestError("stream has no meaning in a batch", "stream")
        while service.engine.open_requests + len(adapter.job.choices) > MAX_OPEN_ANSWERS:
            await asyncio.sleep(0.1)
        with service.running(adapter.job) as handle:
            return await whole_reply(adapter, handle)

    try:
        with service.shared.memory.request():
            return await service.shared.memory_queue.run(attempt), url
    except EngineStopped:
        raise  # not this line's fault: a rerun should try it again
    except Exception as error:
        return ApiError.of(error), url
