"""Throughput and latency at a given number of streams, for a model or a server.

Requests go in waves: all of a wave are sent at once, and the next wave waits for their ends.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

from whimbrel.bench.load import Spread, Timing, spread
from whimbrel.core.errors import WhimbrelError


class Target(Protocol):
    """A model or a server, with the lengths of the prompts and answers to time."""

    max_tokens: int

    def refusal(self, streams: int) -> str | None:
        """Why so many streams cannot run together, if that is known beforehand."""

    def wave(self, streams: int) -> list[Timing]:
        """Send new prompts all at once, and wait for their answers."""

    def preemptions(self) -> int | None:
        """The engine's count so far, if it tells."""


@dataclass(frozen=True)
class Point:
    streams: int
    requests: int
    seconds: float
    output_tokens: int
    output_tokens_per_second: float  # of all streams, over a time that includes their prompts
    stream_tokens_per_second: float  # of the median stream, after its first token
    time_to_first_token_ms: Spread
    time_per_output_token_ms: Spread  # of each answer's mean
    warnings: list[str]  # the ways in which the load was not the one asked for


def measure_point(target: Target, streams: int, requests: int) -> Point:
    """Warm up with one wave, and then time as many as hold at least `requests`."""
    target.wave(streams)
    before = target.preemptions()
    waves = [target.wave(streams) for _ in range(-(-requests // streams))]
    after = target.preemptions()

    timings = [each for wave in waves for each in wave]
    paces = [
        (each.last - each.first) / (each.tokens - 1)
        for each in timings
        if each.tokens > 1 and each.last > each.first
    ]
    first_token, per_token = spread([each.first - each.sent for each in timings]), spread(paces)
    if not first_token or not per_token:
        raise WhimbrelError("every answer came in one piece, so there is no time per token")

    warnings = []
    if (together := min(map(_most_at_once, waves))) < streams:
        warnings.append(
            f"only {together} decoded at once: the engine's max_num_seqs or cache holds no more, "
            "or answers ended before the last prompt was read"
        )
    if before is not None and after is not None and after > before:
        warnings.append(f"the cache did not hold them all (preemptions: {after - before})")
    if short := sum(each.tokens < target.max_tokens for each in timings):
        warnings.append(f"{short} of {len(timings)} answers ended early")

    seconds = sum(max(it.last for it in wave) - min(it.sent for it in wave) for wave in waves)
    tokens = sum(each.tokens for each in timings)
    return Point(
        streams=streams,
        requests=len(timings),
        seconds=seconds,
        output_tokens=tokens,
        output_tokens_per_second=tokens / seconds,
        stream_tokens_per_second=1 / statistics.median(paces),
        time_to_first_token_ms=first_token,
        time_per_output_token_ms=per_token,
        warnings=warnings,
    )


def _most_at_once(wave: Sequence[Timing]) -> int:
    """The most answers that were between their first token and their last at one moment."""
    events = [(each.first, False) for each in wave] + [(each.last, True) for each in wave]
    return max(accumulate(-1 if ends else 1 for _, ends in sorted(events)))
