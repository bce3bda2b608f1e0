"""A scatter chart in plain ASCII, which reads the same in a terminal, a pipe and any locale."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

NARROWEST = 32  # columns
_ROWS = 12  # above the x axis
_ROWS_PER_TICK = 4


class Mark(NamedTuple):
    x: float
    y: float
    label: str


def scatter(marks: Sequence[Mark], x_title: str, y_title: str, width: int) -> str:
    """Draw positive values on linear axes from 0, in lines of at most `width` >= `NARROWEST`."""
    right, top = max(mark.x for mark in marks), max(mark.y for mark in marks)
    ticks = {row: _number(top * row / _ROWS) for row in range(0, _ROWS + 1, _ROWS_PER_TICK)}
    margin = max(map(len, ticks.values()))
    columns = width - margin - 2
    last = columns - 2 - max(len(mark.label) for mark in marks)  # a label fits after this column

    rows: list[list[tuple[int, str]]] = [[] for _ in range(_ROWS + 1)]
    for x, y, label in sorted(marks):
        rows[round(y / top * _ROWS)].append((round(x / right * last), label))
    lines, unlabelled = [y_title], []
    for row in reversed(range(_ROWS + 1)):
        text, left_out = _draw_row(rows[row], columns)
        lines.append(f"{ticks.get(row, ''):>{margin}} |{text}".rstrip())
        unlabelled += left_out

    indent, half = " " * (margin + 1), last // 2
    scale = f"0{_number(right * half / last):>{half}}{_number(right):>{last - half}}"
    lines += [f"{indent}+{'-' * columns}", f"{indent} {scale}", x_title.rjust(width)]
    if unlabelled:
        lines += textwrap.wrap(f"no room to label: {', '.join(unlabelled)}", width)
    return "\n".join(lines)


def _draw_row(marks: list[tuple[int, str]], columns: int) -> tuple[str, list[str]]:
    """Draw (column, label) pairs, left to right. Return the row and the labels that did not fit.

    Marks that are too close for a label between them share one, such as `o o 1,2`. If the row ends
    too soon for that, all of its labels go before its first mark.
    """
    text, pending = "", []
    for index, (column, label) in enumerate(marks):
        text = text[:column].ljust(column) + "o"
        pending.append(label)
        labelled = f"{text} {','.join(pending)}"
        end = marks[index + 1][0] - 1 if index + 1 < len(marks) else columns
        if len(labelled) <= end:
            text, pending = labelled, []
    if not pending:
        return text, []
    shared, columns_used = ",".join(label for _, label in marks), {column for column, _ in marks}
    if len(shared) >= marks[0][0]:
        return text, pending
    bare = "".join("o" if each in columns_used else " " for each in range(marks[0][0], columns))
    return f"{shared} ".rjust(marks[0][0]) + bare, []


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
