"""Parses audio containers just enough to split joined files, and to detect truncation.

FFmpeg stops after the first of several files that were joined, and reads a file that was cut short
as if it were whole. It reports neither, so the few header fields that tell are read here.
"""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from whimbrel.core.errors import RequestError

MAX_PARTS = 1000

# How a file begins: a pattern, and its offset in the file. Each starts with a literal, which
# makes searching fast, and is too long to turn up in sound by chance.
_SIGNATURES = {
    kind: (re.compile(pattern, re.DOTALL), offset)
    for kind, pattern, offset in [
        ("wav", rb"WAVE(?:(?<=RIFF....WAVE)|(?<=RF64....WAVE))", 8),
        ("flac", rb"fLaC(?<!FLAC....fLaC)[\x00\x80]\x00\x00\x22", 0),  # not inside Ogg
        ("ogg", rb"OggS\x00\x02\x00{8}", 0),
        ("mp4", rb"ftyp(?<=\x00\x00\x00.ftyp)[ -~]{4}", 4),
        ("matroska", rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86", 0),
        ("id3", rb"ID3[\x02-\x04]\x00[\x00\x10\x40\x80\xc0][\x00-\x7f]{4}(?:\w{3}|\x00{3})", 0),
    ]
}
_MP3_FRAME = re.compile(rb"\xff[\xe0-\xfe]")
_BARE_STREAM = re.compile(rb"\xff[\xe0-\xfe]|\x00\x00\x01\xba")  # MP3, AAC or MPEG
_MP4_FRAGMENT = b"moof\x00\x00\x00\x10mfhd"
_CLUSTER = b"\x1f\x43\xb6\x75"
# The ids of what a Matroska segment holds beside clusters, and of what a cluster holds.
_MATROSKA_IDS = re.compile(
    rb"\x11\x4d\x9b\x74|\x15\x49\xa9\x66|\x16\x54\xae\x6b|\x1c\x53\xbb\x6b|\x19\x41\xa4\x69"
    rb"|\x10\x43\xa7\x70|\x12\x54\xc3\x67|\x58\x54|[\xa0\xa3\xa7\xab\xaf\xbf\xe7\xec]|" + _CLUSTER
)
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_TRAILER_BYTES = 256  # fewer than this after a file's end are padding or a tag
_MOST_CHUNKS = 100  # of a WAV, before its samples
_WAV_SLACK = 64  # bytes; some programs count their header as sound
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


@dataclass(frozen=True)
class Part:
    """One file of a recording that may have been joined from several."""

    data: bytes
    open_ended: bool = False  # a WAV whose sound runs past the size in its header
    stated_frames: int = 0  # of an MP3, if its first frame tells


def split_parts(data: bytes) -> Iterator[Part]:
    """Split `data` into its files, without their ID3 tags. A truncated file is refused."""
    signatures = _Signatures(data)
    start = 0
    for _ in range(MAX_PARTS):
        while (kind := signatures.kind_at(start)) == "id3":
            start = _id3_end(data, start)
        if kind is None and start and len(data) - start < _TRAILER_BYTES:
            return
        known = _known_end(data, start, kind)
        end = known if _begins_stream(data, known, kind) else signatures.find_next(known)
        if kind == "matroska":
            _check_blocks(data, start, end)
        part = data[start:end]
        if kind == "wav":
            yield Part(part, open_ended=_is_open_ended(part))
        else:
            yield Part(part, stated_frames=_mp3_frames(part))
        if end == len(data):
            return
        start = end
    raise RequestError(f"the audio is joined from more than {MAX_PARTS} files", "file")


def _begins_stream(data: bytes, at: int, after: str | None) -> bool:
    """Whether a file with no signature to search for starts where one of kind `after` ends."""
    if after in ("mp4", "matroska", "ogg"):
        return bool(_BARE_STREAM.match(data, at))
    return _mp3_frames(data[at : at + 64]) > 0  # a WAV's samples may go on, with any bytes


class _Signatures:
    """Finds where files begin, and searches each byte only once for each kind."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._next = dict.fromkeys(_SIGNATURES, -1)

    def kind_at(self, position: int) -> str | None:
        for kind, (pattern, offset) in _SIGNATURES.items():
            if pattern.match(self._data, position + offset):
                return kind
        return None

    def find_next(self, position: int) -> int:
        """Return where the next file starts from `position` on, or the end of the data."""
        for kind, (pattern, offset) in _SIGNATURES.items():
            if self._next[kind] < position:
                found = pattern.search(self._data, position + offset)
                self._next[kind] = found.start() - offset if found else len(self._data)
        return min(self._next.values())


def _known_end(data: bytes, start: int, kind: str | None) -> int:
    """Return a lower bound on the end of the file at `start`, exact if it states its length."""
    match kind:
        case "wav":
            end = _wav_end(data, start)
        case "mp4":
            end = _mp4_end(data, start)
        case "matroska":
            end = _matroska_end(data, start)
        case "ogg":
            end = _ogg_end(data, start)
        case _:
            end = start + 1
    if end > len(data) + (_WAV_SLACK if kind == "wav" else 0):
        sizes = f"{len(data) - start} of the {end - start} bytes that it states"
        raise RequestError(f"the audio file is cut short: it has {sizes}", "file")
    return min(end, len(data))


def _id3_end(data: bytes, start: int) -> int:
    size = 0
    for byte in data[start + 6 : start + 10]:
        size = size << 7 | byte
    footer = 10 if data[start + 5] & 0x10 else 0
    return start + 10 + size + footer


def _wav_sound(data: bytes, start: int) -> tuple[int, int]:
    """Return the offset and the stated size of a WAV's samples. The size is 0 if unstated."""
    at = start + 12
    for _ in range(_MOST_CHUNKS):
        if data[at : at + 4] == b"data" or not _CHUNK_NAME.match(data, at):
            break
        size = _little(data, at + 4, 4)
        at += 8 + size + size % 2
    if data[at : at + 4] != b"data":
        return start + 12, 0  # left for FFmpeg to judge
    if data.startswith(b"RF64", start):
        return at + 8, _little(data, start + 28, 8)
    size = _little(data, at + 4, 4)
    # A program that writes to a pipe cannot come back, and puts about 2 or 4 GiB here.
    is_placeholder = min(abs(size - 2**31), 2**32 - size) <= 2**16
    return at + 8, 0 if is_placeholder else size


def _wav_end(data: bytes, start: int) -> int:
    first, size = _wav_sound(data, start)
    riff_end = start + 8 + _little(data, start + 4, 4)
    return max(first + size, riff_end if size and riff_end <= len(data) else 0)


def _is_open_ended(wav: bytes) -> bool:
    """Whether samples follow those that the header counts, as after a recorder's crash."""
    first, size = _wav_sound(wav, 0)
    rest = len(wav) - first - size
    if rest < _TRAILER_BYTES:
        return False
    for at in (first + size, first + size + size % 2):  # not every program pads
        if _CHUNK_NAME.match(wav, at) and _little(wav, at + 4, 4) <= rest:
            return False
    return True


def _mp4_end(data: bytes, start: int) -> int:
    at = start
    while _CHUNK_NAME.match(data, at + 4):
        name, size = data[at + 4 : at + 8], _big(data, at, 4)
        if size == 1:
            size = _big(data, at + 8, 8)
        is_foreign = at + size > len(data) and name not in (b"mdat", b"moov", b"moof")
        if size < 8 or is_foreign or (name == b"ftyp" and at > start):
            break
        at += size
    if _find_before(data, _MP4_FRAGMENT, b"ftyp", at) >= 0:
        raise _damaged(at)
    return max(at, start + 1)


def _matroska_segment(data: bytes, start: int) -> tuple[int, int | None]:
    """Return the offset and size of the Segment, which holds all of a file but its header."""
    first, size = _ebml_content(data, start + 4)
    return _ebml_content(data, first + (size or 0) + 4)


def _matroska_end(data: bytes, start: int) -> int:
    first, size = _matroska_segment(data, start)
    if size is None:  # the headers before the first cluster may hold a codec's signature
        return max(_find_before(data, _CLUSTER, data[start : start + 4], first), start + 1)
    return first + size


def _check_blocks(data: bytes, start: int, stop: int) -> None:
    """Refuse a Matroska file with a broken block. FFmpeg would skip the rest of its cluster."""
    at, size = _matroska_segment(data, start)
    stop = stop if size is None else at + size
    while element := _MATROSKA_IDS.match(data, at, stop):
        first, length = _ebml_content(data, element.end())
        following = first if element[0] == _CLUSTER or length is None else first + length
        if following > stop:
            break
        at = following
    if size is not None:
        is_damaged = at < stop
    elif element:  # a stream may be stopped within a block, but then no cluster follows
        is_damaged = data.find(_CLUSTER, element.end(), stop) >= 0
    else:
        is_damaged = len(data[at:stop].rstrip(b"\0")) >= _TRAILER_BYTES
    if is_damaged:
        raise _damaged(at)


def _ebml_content(data: bytes, at: int) -> tuple[int, int | None]:
    """Return the offset and size of an EBML element's content. `at` is the end of its id."""
    width = 9 - _big(data, at, 1).bit_length()
    unknown = 2 ** (7 * width) - 1
    size = _big(data, at, width) & unknown
    return at + width, None if size == unknown else size


def _ogg_end(data: bytes, start: int) -> int:
    """Find the end of an Ogg file, checking each page's CRC: FFmpeg silently skips bad pages."""
    at, is_past_headers = start, False
    while data.startswith(b"OggS", at):
        begins_stream = _big(data, at + 5, 1) & 2
        body = at + 27 + _big(data, at + 26, 1)
        end = body + sum(data[at + 27 : body])
        if end > len(data) or (begins_stream and is_past_headers):
            return max(at, start + 1)
        page = data[at : at + 22] + bytes(4) + data[at + 26 : end]
        if _ogg_checksum(page) != _little(data, at + 22, 4):
            raise _damaged(at)
        at, is_past_headers = end, not begins_stream
    following = data.find(b"OggS\x00", at)
    if following >= 0 and not _big(data, following + 5, 1) & 2:
        raise _damaged(at)
    return at


def _ogg_checksum(page: bytes) -> int:
    """Compute Ogg's CRC, which is zlib's with the bits reversed and without its two inversions."""
    mirrored = zlib.crc32(page.translate(_BITS_REVERSED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_BITS_REVERSED), "big")


def _mp3_frames(part: bytes) -> int:
    """Return the frame count in an MP3's Xing, Info or VBRI header, or 0 if it has none."""
    if not _MP3_FRAME.match(part):
        return 0
    if part.startswith(b"VBRI", 36):
        return _big(part, 50, 4)
    for at in (13, 21, 36):  # by the MPEG version and the channels
        if part.startswith((b"Xing", b"Info"), at) and _big(part, at + 4, 4) & 1:
            return _big(part, at + 8, 4)
    return 0


def _damaged(at: int) -> RequestError:
    return RequestError(f"the audio is damaged near byte {at}", "file")


def _find_before(data: bytes, wanted: bytes, next_file: bytes, start: int) -> int:
    stop = data.find(next_file, start)
    return data.find(wanted, start, len(data) if stop < 0 else stop)


def _little(data: bytes, at: int, width: int) -> int:
    return int.from_bytes(data[at : at + width], "little")


def _big(data: bytes, at: int, width: int) -> int:
    return int.from_bytes(data[at : at + width], "big")
