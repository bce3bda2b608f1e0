"""The hostile clients of `soak.py`. Each returns the statuses that it got.

Large bodies are built once, so that the soak's own work does not show as a pause in a stream.
"""

import asyncio
import io
import json
import os
import resource
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from whimbrel.bench.client import Client

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MIB, NAN_TOKEN = 2**20, 7
SHORT, HELLO = (
    {"prompt": "Hello", "max_tokens": 2, "temperature": 0},
    [{"role": "user", "content": "Hi"}],
)
CLOSED, WORKING = "closed", "still working"  # in place of a status

Status = int | str
Run = Callable[["Target"], Awaitable[list[Status]]]


class Target:
    """A server that the soak has started."""

    def __init__(self, pid: int, port: int) -> None:
        self._pid, self._port = pid, port
        self.client = Client(f"http://127.0.0.1:{port}")

    def processes(self) -> list[int]:
        """The server's process, its engine's, and any below that."""
        pids = [self._pid]
        for pid in pids:
            for path in Path(f"/proc/{pid}/task").glob("*/children"):
                with suppress(OSError):  # the thread has ended
                    pids += map(int, path.read_text().split())
        return pids

    @asynccontextmanager
    async def connection(self, data: bytes) -> AsyncIterator[socket.socket]:
        """A socket that has sent `data`, or as much of it as the server took."""
        loop = asyncio.get_running_loop()
        with socket.socket() as link:
            link.setblocking(False)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            await loop.sock_connect(link, ("127.0.0.1", self._port))
            with suppress(ConnectionError):
                await loop.sock_sendall(link, data)
            yield link

    async def send(self, data: bytes, seconds: float = 20) -> Status:
        """Send a request, and hang up when its reply begins or after `seconds`."""
        async with self.connection(data) as link:
            return await status_on(link, seconds)


async def status_on(link: socket.socket, seconds: float) -> Status:
    try:
        start = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(link, 12), seconds)
    except TimeoutError:
        return WORKING
    except ConnectionError:
        return CLOSED
    return int(start[9:]) if start else CLOSED


def head(path: str, length: int, *headers: str) -> bytes:
    lines = f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {length}", *headers
    return "\r\n".join([*lines, "", ""]).encode()


def post(path: str, body: dict[str, Any] | bytes, *headers: str) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(path, len(data), *headers) + data


def completion(**fields: Any) -> bytes:
    return post(COMPLETIONS, SHORT | fields)


def at_once(*requests: bytes, seconds: float = 20) -> Run:
    return lambda target: asyncio.gather(*(target.send(each, seconds) for each in requests))


def held_open(data: bytes, count: int, seconds: float) -> Run:
    """Open `count` connections that send `data` and then nothing."""

    async def run(target: Target) -> list[Status]:
        async with AsyncExitStack() as stack:
            links = [await stack.enter_async_context(target.connection(data)) for _ in range(count)]
            await asyncio.sleep(seconds)
            statuses: list[Status] = []
            for link in links:
                statuses.append(_status_by_now(link))
                link.close()
                await asyncio.sleep(0)
            return statuses

    return run


def _status_by_now(link: socket.socket) -> Status:
    try:
        return int(start[9:]) if (start := link.recv(12)) else CLOSED
    except BlockingIOError:
        return WORKING
    except ConnectionError:
        return CLOSED


async def stalled_upload(target: Target) -> Status:
    return await target.send(head(COMPLETIONS, 100) + b"{", seconds=90)


async def failed_allocation(target: Target) -> list[Status]:
    """Ask for the logits of a long prompt, while the engine is near its `ulimit -v`.

    The engine keeps the blocks that it has had, so no other kind may score a long prompt.
    """
    engine = target.processes()[1]
    size = int(Path(f"/proc/{engine}/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    before = resource.prlimit(engine, resource.RLIMIT_AS)
    resource.prlimit(engine, resource.RLIMIT_AS, (size + 16 * MIB, before[1]))
    try:
        return [await target.send(completion(prompt=[1000] * 2000, echo=True, logprobs=1))]
    finally:
        resource.prlimit(engine, resource.RLIMIT_AS, before)


@cache
def silent_upload(seconds: int) -> bytes:
    """A transcription request for silence, as FLAC, of which an hour takes little room."""
    import av

    with av.open(sound := io.BytesIO(), "w", format="flac") as output:
        stream = output.add_stream("flac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), layout="mono")
        frame.sample_rate = 8000
        for _ in range(seconds):
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    form = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    form += sound.getvalue() + b"\r\n--edge--\r\n"
    kind = "Content-Type: multipart/form-data; boundary=edge"
    return post("/v1/audio/transcriptions", form, kind)


async def audio(target: Target) -> list[Status]:
    """Many short recordings, a long one, and one that is too long."""
    short, long, too_long = [await asyncio.to_thread(silent_upload, it) for it in (60, 1800, 7260)]
    return await at_once(*[short] * 50, long, too_long, seconds=60)(target)


class Kind(NamedTuple):
    run: Run
    expected: set[Status]


_THOUGHTS = {"role": "assistant", "content": [{"type": "thinking", "thinking": "x" * 40}] * 30_000}
_OFFER = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
_SETTLED = {200, 400}

KINDS = {
    # Constraints
    "costly_mask": Kind(
        at_once(completion(regex="[0-9]{4}" + ".?" * 30_000, max_tokens=16)), _SETTLED
    ),
    "ambiguous_grammar": Kind(
        at_once(completion(grammar="start: s\ns: s s | s s s | /./", n=16, max_tokens=16)), _SETTLED
    ),
    "slow_compiles": Kind(
        at_once(*[completion(regex="a?" * 100_000)] * 2, completion(guided_choice=["yes", "no"])),
        _SETTLED,
    ),
    # Memory
    "echo_n_logprobs": Kind(
        at_once(completion(prompt=[[1000] * 2000] * 8, n=128, echo=True, logprobs=20)), {400}
    ),
    "n_long_prompts": Kind(
        at_once(completion(prompt=[[1000 + it] * 8000 for it in range(16)], n=128)), {200, 400}
    ),
    "template_kwargs": Kind(
        at_once(
            post(CHAT, {"messages": HELLO * 5000, "chat_template_kwargs": {"eos_token": "x" * MIB}})
        ),
        {400},
    ),
    "unfinished_uploads": Kind(
        held_open(head(COMPLETIONS, 31 * MIB + 1) + bytes(31 * MIB), 40, 1), {WORKING, 429}
    ),
    "audio": Kind(audio, _SETTLED),
    # Fairness
    "many_prompts": Kind(
        at_once(completion(prompt=[[1000 + it] * 1000 for it in range(1024)]), seconds=4),
        {200, WORKING},
    ),
    "long_prompt": Kind(at_once(completion(prompt=[2000] * 8000), seconds=4), {200, WORKING}),
    # Faults in a step
    "failed_allocation": Kind(failed_allocation, {500}),
    "nan_logits": Kind(at_once(completion(prompt=[1000, NAN_TOKEN, 1000])), {500}),
    # Connections
    "huge_header": Kind(at_once(head(COMPLETIONS, 0, "Cookie: " + "x" * 16 * MIB)), {431, CLOSED}),
    "many_connections": Kind(
        held_open(head(COMPLETIONS, 100) + b"{", 9000, 1), {WORKING, 503, CLOSED}
    ),
    "unread_streams": Kind(
        held_open(completion(stream=True, max_tokens=8000, ignore_eos=True, logprobs=20), 4, 3),
        {200},
    ),
    "h2c_upgrade": Kind(at_once(post(COMPLETIONS, SHORT, *_OFFER)), {200}),
    "oversized_body": Kind(at_once(post(COMPLETIONS, bytes(40 * MIB), "Connection: close")), {413}),
    # Limits
    "past_limits": Kind(
        at_once(
            completion(metadata=[0] * 2**21),
            completion(metadata=[[]] * 2**17),
            completion(prompt="word " * 4 * MIB),
            post("/tokenize", {"prompt": " a" * (2**17 + 1)}),
        ),
        {400},
    ),
    "thinking_blocks": Kind(
        at_once(post("/v1/messages/count_tokens", {"messages": [_THOUGHTS, *HELLO]})), {200}
    ),
}
