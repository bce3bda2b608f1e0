"""Pairs the rows of an earlier run with the lines of this one."""

from collections import defaultdict, deque
from collections.abc import Hashable
from pathlib import Path

from whimbrel.core.errors import SettingsError
from whimbrel.server.batch.lines import REPEATED_ID, Line
from whimbrel.server.batch.rows import VERSION, Origin, Row

Rows = dict[int, Row]
"""The rows of an output file, by line number."""


def pair_rows(rows: Rows, lines: list[Line], origin: Origin, path: Path) -> dict[int, Line]:
    """Map each row that is still valid to its input line.

    The rows left out are errors to be tried again. Any other mismatch means that the output is
    another job's, and is refused.
    """
    ids = {line.custom_id for line in lines}
    stamped = {number: row for number, row in rows.items() if row.stamp}
    pairs = _pair(stamped, lines, origin, by_digest=True)
    taken = {line.number for line in pairs.values()}
    others = {number: row for number, row in rows.items() if not row.stamp}
    pairs |= _pair(others, [it for it in lines if it.number not in taken], origin, by_digest=False)

    for number, row in rows.items():
        if row.stamp and row.stamp.version != VERSION:
            problem = "was written by a newer Whimbrel"
        elif row.custom_id is not None and row.custom_id not in ids:
            problem = "has no request in the input"
        elif row.stamp and row.stamp.model != origin.model and not row.error:
            problem = "was answered by another model, quantisation or chat template"
        elif number not in pairs and not row.error:
            problem = "answers a request that has changed since, or that has another row"
        else:
            continue
        raise SettingsError(
            f"the row for {row.custom_id!r:.80} in line {number} of {path} {problem}: "
            "choose another output, or delete the rows that you no longer want"
        )
    return pairs


def _pair(rows: Rows, lines: list[Line], origin: Origin, *, by_digest: bool) -> dict[int, Line]:
    """Pair rows with lines, by digest or by id alone. Lines that look alike go in order."""
    waiting: dict[Hashable, deque[Line]] = defaultdict(deque)
    for line in lines:
        waiting[line.custom_id, line.digest if by_digest else line.is_repeat].append(line)
    pairs = {}
    for number, row in rows.items():
        is_repeat = bool(row.error and row.error.message.endswith(REPEATED_ID))
        alike = waiting[row.custom_id, row.stamp.request if row.stamp else is_repeat]
        if alike and not _may_be_cured(row, origin):
            pairs[number] = alike.popleft()
    return pairs


def _may_be_cured(row: Row, origin: Origin) -> bool:
    """Whether an error row may be due to a failed step, or to another model or other flags."""
    if row.error is None:
        return False
    if row.response.status_code >= 500:
        return True
    if row.stamp is None:
        return row.error.code == "model_not_found"
    return (row.stamp.model, row.stamp.flags) != (origin.model, origin.flags)
