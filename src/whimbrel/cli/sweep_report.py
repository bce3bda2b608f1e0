"""What `whimbrel bench --sweep` prints."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict

from whimbrel.bench.chart import NARROWEST, Mark, scatter
from whimbrel.bench.sweep import Point, Target, measure_point
from whimbrel.cli.terminal import note
from whimbrel.core.errors import SettingsError

_WIDEST_CHART = 72
_HEADING = f"""\
{"":7}{"tokens/s":>20}{"first token, ms":>20}{"per token, ms":>18}
{"streams":7}{"total":>10}{"each":>10}{"median":>10}{"p99":>10}{"median":>9}{"p99":>9}"""


def report_sweep(target: Target, counts: Sequence[int], requests: int, *, as_json: bool) -> None:
    """Measure each count of streams. Ctrl-C or an error still prints the points before it."""
    skipped = {count: why for count in counts if (why := target.refusal(count))}
    if len(skipped) == len(counts):
        raise SettingsError(f"cannot run {counts[0]} streams: {skipped[counts[0]]}")
    for count, why in skipped.items():
        note(f"skipping {count} streams: {why}")
    if target.preemptions() is None:
        note("the server's /metrics has no count of preemptions, so a full cache may go unnoticed")

    show = note if as_json else _print  # beside JSON, the table shows the progress
    points: list[Point] = []
    try:
        show(_HEADING)
        for count in counts:
            if count not in skipped:
                points.append(measure_point(target, count, requests))
                show(_row(points[-1]))
    finally:
        for point in points:
            for warning in point.warnings:
                show(f"* {point.streams} streams: {warning}")
        if as_json:
            left_out = [{"streams": count, "reason": why} for count, why in skipped.items()]
            print(json.dumps({"points": list(map(asdict, points)), "skipped": left_out}, indent=2))
        elif len(points) > 1:
            _print_chart(points)


def _print(line: str) -> None:
    print(line, flush=True)


def _label(point: Point) -> str:
    return f"{point.streams}{'*' * bool(point.warnings)}"


def _row(point: Point) -> str:
    first, each = point.time_to_first_token_ms, point.time_per_output_token_ms
    return (
        f"{_label(point):<7} {point.output_tokens_per_second:>9,.1f}"
        f" {point.stream_tokens_per_second:>9,.1f} {first.median:>9,.1f} {first.p99:>9,.1f}"
        f" {each.median:>8,.2f} {each.p99:>8,.2f}"
    )


def _print_chart(points: Sequence[Point]) -> None:
    width = min(shutil.get_terminal_size().columns, _WIDEST_CHART)
    if width < NARROWEST:
        note(f"the chart needs {NARROWEST} columns")
        return
    marks = [
        Mark(point.time_per_output_token_ms.median, point.output_tokens_per_second, _label(point))
        for point in points
    ]
    print("\n" + scatter(marks, "median ms per output token", "total tokens/s, by streams", width))
