"""Decodes an image to upright RGB, after checking its size."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from whimbrel.core.memory import MIB, reserved

MAX_BYTES = 32 * MIB
MAX_PIXELS = 2**26
MAX_SIDE = 2**15  # resizing takes memory by the side, even for a line one pixel wide

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_BYTES_PER_PIXEL = 4  # in Pillow, for RGB too
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageError(ValueError):
    """An image cannot be used. The message goes on from a name for it, as in "is not an image"."""


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ImageError(f"is larger than {MAX_BYTES // MIB} MiB")


def read_file(path: os.PathLike[str]) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ImageError(f"cannot be read from {error.filename}: {error.strerror}") from error


@contextmanager
def decoded(given: Any) -> Iterator[Image.Image]:
    """Decode a file's bytes, a Pillow image or uint8 `[height, width, 3]`, for use in this block.

    An animation gives its first frame.
    """
    with _errors_named():
        image = _opened(given)
    if not 0 < (pixels := image.width * image.height) <= MAX_PIXELS or max(image.size) > MAX_SIDE:
        limits = f"from 1 to {MAX_PIXELS:,}, and up to {MAX_SIDE:,} on a side"
        raise ImageError(f"has {image.width} × {image.height} pixels; it may have {limits}")
    copies = 3 if image.mode == "RGB" else 5
    with reserved(copies * _BYTES_PER_PIXEL * pixels, "decoding an image"):
        with _errors_named():
            image = _as_rgb(_upright(image))
        yield image


def _opened(given: Any) -> Image.Image:
    """Read no more than the header."""
    if isinstance(given, Image.Image):
        return given
    if isinstance(given, bytes):
        check_bytes(len(given))
        return Image.open(io.BytesIO(given), formats=_FORMATS)
    if isinstance(given, np.ndarray) and given.dtype == np.uint8:
        return Image.fromarray(given)
    raise ImageError(f"must be a URL or, in Python, an image, not {type(given).__name__}")


def _upright(image: Image.Image) -> Image.Image:
    """Unlike Pillow's `exif_transpose`, this does not fail on a flaw elsewhere in the EXIF data."""
    image.load()
    turn = None
    with suppress(SyntaxError, ValueError, struct.error):  # as viewers pass over unreadable data
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # which Pillow would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _errors_named() -> Iterator[None]:
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise ImageError(f"has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise ImageError(f"is damaged: {error!s:.100}") from error
