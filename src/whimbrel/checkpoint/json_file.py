"""Reads a checkpoint's JSON files."""

import json
from pathlib import Path

from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError
from whimbrel.core.text_file import read_text


def read_json(path: Path, *, optional: bool = False) -> Json:
    """Read a file that holds one JSON object. An `optional` one that is absent gives `{}`."""
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path, CheckpointError))
    except (json.JSONDecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value
