"""Reads text files in the encodings that editors save."""

import json
from io import BytesIO, TextIOWrapper
from pathlib import Path

from whimbrel.core.errors import SettingsError, WhimbrelError


def read_text(
    path: Path, error_type: type[WhimbrelError] = SettingsError, *, errors: str = "strict"
) -> str:
    """Read UTF-8, -16 or -32, with any line ends. `errors` is as for `bytes.decode`."""
    try:
        data = path.read_bytes()
        return TextIOWrapper(BytesIO(data), json.detect_encoding(data), errors).read()
    except OSError as error:
        raise error_type(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        reason = f"line {line} is not valid {error.encoding.upper()}; save it as UTF-8"
        raise error_type(f"cannot read {path}: {reason}") from error
