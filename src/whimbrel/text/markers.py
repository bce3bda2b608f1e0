"""Finds strings in a text that has not all arrived."""

from collections.abc import Sequence


def split_at_marker(text: str, markers: Sequence[str]) -> tuple[str, str | None, str]:
    """Split `text` into (before, marker, after), at the marker that is complete first.

    With none, `after` is the tail that could still grow into one. Putting it before the next
    piece of text gives the same marker at the same place, wherever the text was cut.
    """
    found = [(at + len(marker), at) for marker in markers if (at := text.find(marker)) >= 0]
    if found:
        end, start = min(found)
        return text[:start], text[start:end], text[end:]
    held = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), held)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, held)
        if at >= 0:
            held = at
    return text[:held], None, text[held:]
