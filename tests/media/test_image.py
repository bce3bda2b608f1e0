"""Image files as people save them, and the limits on them."""

import base64
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from tests.support.vision import data_url, encoded, picture
from whimbrel.core.errors import RequestError
from whimbrel.core.memory import MemoryBudget
from whimbrel.media.image import ImageError, decoded
from whimbrel.media.image_urls import read_url

CLEAN = picture(160, 96)
GREY = CLEAN.convert("L")
PNG = encoded(CLEAN)


def pixels(given):
    with decoded(given) as image:
        assert image.mode == "RGB"
        return np.asarray(image).astype(int)


def turned(format):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return encoded(CLEAN.rotate(90, expand=True), format, exif=exif, quality=95)


# A quarter turn, and a resolution that is written as text.
ODD_EXIF = b"Exif\0\0II" + struct.pack(
    "<HIH HHII HHI4s I", 42, 8, 2, *(0x0112, 3, 1, 6), *(0x011A, 2, 3, b"72"), 0
)
SAVED = {
    "odd exif": (encoded(CLEAN.rotate(90, expand=True), "JPEG", exif=ODD_EXIF, quality=95), CLEAN),
    "unreadable exif": (encoded(CLEAN, exif=b"Exif\0\0not TIFF"), CLEAN),
    "cut exif": (encoded(CLEAN, exif=ODD_EXIF[:11]), CLEAN),
    "png": (PNG, CLEAN),
    "progressive jpeg": (encoded(CLEAN, "JPEG", quality=95, progressive=True), CLEAN),
    "webp": (encoded(CLEAN, "WEBP", lossless=True), CLEAN),
    "animated gif": (encoded(GREY, "GIF", save_all=True, append_images=[GREY.rotate(180)]), GREY),
    "cmyk": (encoded(CLEAN.convert("CMYK"), "JPEG", quality=95), CLEAN),
    "grey": (encoded(GREY), GREY),
    "16-bit grey": (encoded(Image.fromarray(np.asarray(GREY) * np.uint16(257))), GREY),
    **{f"turned {format}": (turned(format), CLEAN) for format in ("JPEG", "PNG", "WEBP")},
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_gives_the_clean_image(name):
    data, clean = SAVED[name]
    assert np.abs(pixels(data) - np.asarray(clean.convert("RGB"))).mean() < 4


def test_every_orientation_is_turned_as_pillow_does():
    for orientation in range(10):
        (image := CLEAN.copy()).getexif()[0x0112] = orientation
        np.testing.assert_array_equal(pixels(image), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF")])
def test_what_is_transparent_becomes_white(mode, format):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((1, 0), (0, 0, 0, 255))
    assert pixels(encoded(image.convert(mode), format)).tolist() == [[[255] * 3, [0] * 3]]


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (b"", "not a PNG"),
        (encoded(CLEAN, "TIFF"), "not a PNG"),
        (PNG[: len(PNG) // 2], "damaged"),
        (claiming(9000, 9000), "9000 × 9000 pixels"),
        (claiming(90_000, 90_000), "more than 67,108,864 pixels"),
        (claiming(40_000, 1), "32,768 on a side"),
        (7, "not int"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_bad_image_is_refused_by_its_cause(given, reason):
    with pytest.raises(ImageError, match=reason):
        pixels(given)


def test_memory_is_reserved_before_decoding():
    with (
        patch.object(ImageFile.ImageFile, "load", side_effect=AssertionError),
        MemoryBudget(2**26).request(),
        pytest.raises(RequestError, match="decoding an image"),
    ):
        pixels(claiming(4000, 4000))


def test_data_urls_as_tools_write_them():
    header = "data:image/png;base64,"
    url_safe = base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    for url in data_url(PNG), header + base64.encodebytes(PNG).decode(), header + url_safe:
        assert read_url(url, ()) == PNG
    for url, reason in (header + "a*b", "bad base64"), ("data:,a", "not in"), ("a.png", "data URL"):
        with pytest.raises(ImageError, match=reason):
            read_url(url, ())


@pytest.fixture(scope="module")
def host():
    """A web server on loopback, with the `paths` that it was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            away = f"http://localhost:{server.server_port}/image"
            target = {"/moved": "/image", "/loop": "/loop", "/away": away}.get(self.path)
            self.send_response(302 if target else 200 if self.path == "/image" else 404)
            if target:
                self.send_header("location", target)
            self.end_headers()
            self.wfile.write(PNG if self.path == "/image" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_only_allowed_hosts_are_contacted(host, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")

    def fetch(path, allowed=("127.0.0.1",)):
        host.paths = []
        return read_url(f"http://127.0.0.1:{host.server_port}{path}", allowed)

    assert fetch("/moved") == fetch("/away", ["127.0.0.1", "LocalHost"]) == PNG
    for path, allowed, asked in ("/image", [], []), ("/away", ["127.0.0.1"], ["/away"]):
        with pytest.raises(ImageError, match="--allowed-media-domains"):
            fetch(path, allowed)
        assert host.paths == asked
    for path, reason in ("/loop", "5 redirects"), ("/gone", "answered 404"):
        with pytest.raises(ImageError, match=reason):
            fetch(path)
    with patch("whimbrel.media.image.MAX_BYTES", 100), pytest.raises(ImageError, match="larger"):
        fetch("/image")
