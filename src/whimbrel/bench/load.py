"""Loads any OpenAI-compatible server with streamed completions."""

import asyncio
import json
import random
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import uvloop

from whimbrel.bench.client import Client, Pieces, ServerError, joined

# Each is one token in any common vocabulary.
_WORDS = "time year day man world life hand part place work week case point home water room"
_PREEMPTIONS = re.compile(rb"^vllm:num_preemptions_total(?:{.*})? +(\d[\d.e+]*)", re.MULTILINE)


@dataclass(frozen=True)
class Stream:
    """One streamed completion. Times are from `time.perf_counter()`."""

    sent: float
    arrivals: list[float]  # of the chunks that carry a choice
    usage: dict[str, Any]

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


@dataclass(frozen=True)
class Timing:
    """When a request was sent, and its first and last tokens came, by `time.perf_counter()`."""

    sent: float
    first: float
    last: float
    tokens: int


@dataclass(frozen=True)
class Spread:
    """Statistics of a set of latencies, in milliseconds."""

    median: float
    p99: float
    worst: float


@dataclass(frozen=True)
class LoadReport:
    requests: int
    concurrency: int
    seconds: float
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    time_to_first_token_ms: Spread | None
    gap_between_tokens_ms: Spread | None


@dataclass
class ServerTarget:
    """A server as the `Target` of a sweep."""

    client: Client
    model: str
    prompt_tokens: int
    max_tokens: int

    def refusal(self, streams: int) -> None:
        """The API does not tell a server's limits."""

    def wave(self, streams: int) -> list[Timing]:
        prompts = [fresh_prompt(self.prompt_tokens) for _ in range(streams)]

        async def send_all() -> list[tuple[float, Pieces]]:
            sends = (_send(self.client, self.model, each, self.max_tokens) for each in prompts)
            return await asyncio.gather(*sends)

        answers = [_read(*reply) for reply in uvloop.run(send_all())]
        return [
            Timing(each.sent, each.arrivals[0], each.arrivals[-1], each.usage["completion_tokens"])
            for each in answers
        ]

    def preemptions(self) -> int | None:
        """The count in `/metrics`, under the name that both vLLM and Whimbrel give it."""
        try:
            counts = _PREEMPTIONS.findall(joined(uvloop.run(self.client.send("/metrics"))))
        except ServerError:
            return None
        return round(sum(map(float, counts))) if counts else None


def fresh_prompt(words: int) -> str:
    """Words in an order that no cache has seen."""
    return " ".join(random.choices(_WORDS.split(), k=words))


async def first_model(client: Client) -> str:
    try:
        return str(json.loads(joined(await client.send("/v1/models")))["data"][0]["id"])
    except (ValueError, LookupError, TypeError) as error:
        raise ServerError("/v1/models lists no model: name one") from error


async def run_load(
    client: Client, model: str, prompts: Sequence[Any], max_tokens: int, concurrency: int
) -> LoadReport:
    """Keep `concurrency` requests open until every prompt has had its `max_tokens`."""
    waiting, replies = iter(prompts), []

    async def work() -> None:
        for prompt in waiting:
            replies.append(await _send(client, model, prompt, max_tokens))

    started = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(concurrency)))
    seconds = time.perf_counter() - started
    streams = [_read(*reply) for reply in replies]  # only now, off the clock
    output_tokens = sum(stream.usage["completion_tokens"] for stream in streams)
    return LoadReport(
        requests=len(streams),
        concurrency=concurrency,
        seconds=seconds,
        prompt_tokens=sum(stream.usage["prompt_tokens"] for stream in streams),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        time_to_first_token_ms=spread([stream.arrivals[0] - stream.sent for stream in streams]),
        gap_between_tokens_ms=spread([gap for stream in streams for gap in stream.gaps]),
    )


async def complete(client: Client, model: str, prompt: Any, max_tokens: int) -> Stream:
    return _read(*await _send(client, model, prompt, max_tokens))


async def _send(client: Client, model: str, prompt: Any, max_tokens: int) -> tuple[float, Pieces]:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return time.perf_counter(), await client.send("/v1/completions", body)


def _read(sent: float, pieces: Pieces) -> Stream:
    arrivals, usage = [], None
    for arrival, chunk in _chunks(pieces):
        if "error" in chunk:
            raise ServerError(f"a stream failed: {chunk['error']!r:.300}")
        if chunk.get("choices"):
            arrivals.append(arrival)
        usage = chunk.get("usage") or usage
    if not arrivals or not usage:
        raise ServerError("a stream ended without a choice or without its usage")
    return Stream(sent, arrivals, usage)


def _chunks(pieces: Pieces) -> Iterator[tuple[float, dict[str, Any]]]:
    rest = b""
    for arrival, data in pieces:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and b"{" in line:
                try:
                    yield arrival, json.loads(line.removeprefix(b"data:"))
                except ValueError as error:
                    raise ServerError(f"a chunk is not JSON: {line!r:.100}") from error


def spread(seconds: list[float]) -> Spread | None:
    if not seconds:
        return None
    ranked = sorted(1000 * each for each in seconds)
    return Spread(statistics.median(ranked), ranked[len(ranked) * 99 // 100], ranked[-1])
