"""Reads text files in the encodings that editors save."""

import json
from io import BytesIO, TextIOWrapper
from pathlib import Path

from whimbrel.core.errors import SettingsError, WhimbrelError


def read_text(
    path: Path, error_type: type[WhimbrelError] = SettingsError, *, errors: str = "strict"
) -> str:
    """Read a file, and decode it as `decode_text` does."""
    try:
        return decode_text(path.read_bytes(), str(path), error_type, errors=errors)
    except OSError as error:
        raise error_type(f"cannot read {path}: {error.strerror}") from error


def decode_text(
    data: bytes,
    name: str,
    error_type: type[WhimbrelError] = SettingsError,
    *,
    errors: str = "strict",
) -> str:
    """Decode UTF-8, -16 or -32, with any line ends. `errors` is as for `bytes.decode`."""
    try:
        return TextIOWrapper(BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        reason = f"line {line} is not valid {error.encoding.upper()}; save it as UTF-8"
        raise error_type(f"cannot read {name}: {reason}") from error
