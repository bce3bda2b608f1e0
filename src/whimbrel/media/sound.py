"""Decodes sound files to mono samples, through PyAV."""

import io
import math
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from whimbrel.core.errors import RequestError, TooSlow
from whimbrel.core.extras import require_extra
from whimbrel.core.memory import reserve
from whimbrel.media.containers import Part, split_parts
from whimbrel.ops.tensor import Array

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer
    from av.stream import Stream

RATE = 16_000
MAX_SECONDS = 2 * 60 * 60
FORMATS = "WAV, FLAC, MP3, Ogg, M4A, MP4, MPEG, AAC or WebM"

# Only these demuxers, and no protocol: a playlist would make FFmpeg open other files and URLs.
_OPTIONS = {
    "format_whitelist": "wav,flac,mp3,ogg,mov,mpeg,aac,matroska",
    "protocol_whitelist": "none",
    "correct_ts_overflow": "0",  # or the restart of times in a joined MPEG could look like a gap
}
_BYTES_A_SECOND = 4 * RATE
_SLOWEST_RATE = 1000
_FASTEST_RATE = 2_000_000  # the resampler's filter grows with it, to gigabytes
_MOST_CHANNELS = 64  # that FFmpeg resamples
_SLACK_SECONDS = 0.1  # by which encoders' delay and padding may shift a length or a time
_SLACK_FRAMES = 3
# A bare stream may have a tag or a broken frame between its frames, as where two were joined.
_JUNK_BYTES = 512
_SKIPPED_BYTES = 2048  # in all of an AAC stream, whose demuxer drops them without a word
_LAST_JUNK_BYTES = 2**14
# In seconds, for the formats whose frames have times and never pause.
_GREATEST_GAP = {"flac": 0.001, "mpeg": _SLACK_SECONDS}
_CORRELATED = 0.3  # below this, two channels have too little in common to cancel


def require_decoder() -> None:
    require_extra("audio", "transcribing")


def read_sound(data: bytes, cpu_seconds: float = math.inf) -> Array:
    """Decode a whole recording to mono float32 at `RATE`. A damaged or cut file is refused.

    Raises `TooSlow` once decoding has taken `cpu_seconds`.
    """
    require_decoder()
    import av

    if not data:
        raise RequestError("the audio file is empty", "file")
    parts = list(split_parts(data))
    samples = array("f")  # grows in place, where joining blocks would need twice the memory
    try:
        seconds = 0.0
        for part in parts:
            seconds = _measure(part, seconds)
        paid = math.ceil(seconds) * _BYTES_A_SECOND
        reserve(paid, "its audio", "file")
        deadline = time.thread_time() + cpu_seconds
        for part in parts:
            for block in _decode(part):
                if time.thread_time() > deadline:
                    message = f"the audio takes more than {cpu_seconds} s to decode"
                    raise TooSlow(f"{message}: lower its rate or its channels", "file")
                samples.frombytes(block.tobytes())
                # Packets can hold more than they say, and gaps are filled.
                _check_length(seconds := len(samples) / RATE)
                if seconds * _BYTES_A_SECOND > paid:
                    reserve(more := paid // 8 + _BYTES_A_SECOND, "its audio", "file")
                    paid += more
    except av.FFmpegError as error:
        message = f"the audio is damaged, or is not {FORMATS}: {error.strerror}"
        raise RequestError(message, "file") from error
    if not samples:
        raise RequestError("the audio file holds no sound", "file")
    return np.frombuffer(samples, np.float32)


def _open(part: Part) -> "InputContainer":
    import av

    options = _OPTIONS | {"codec_whitelist": _audio_decoders()}
    if part.open_ended:
        options["ignore_length"] = "1"
    return av.open(io.BytesIO(part.data), "r", container_options=options)


@cache
def _audio_decoders() -> str:
    """List FFmpeg's audio decoders. Allowing only these keeps it from decoding a huge picture."""
    import av

    names = []
    for name in av.codecs_available:
        with suppress(av.codec.codec.UnknownCodecError):  # the name of an encoder
            if (codec := av.Codec(name, "r")).type == "audio":
                names.append(codec.name)
    return ",".join(names)


def _track(container: "InputContainer") -> "Stream":
    stream = container.streams.best("audio") or next(iter(container.streams.audio), None)
    if stream is None or stream.codec_context is None:
        raise RequestError("the file has no audio track that can be decoded", "file")
    return stream


def _measure(part: Part, seconds: float) -> float:
    """Check a part's length from its packets, without decoding, and return it plus `seconds`."""
    with _open(part) as container:
        stream = _track(container)
        unit = float(stream.time_base or 0)
        ticks, packets, size = 0, 0, 0
        for packet in container.demux(stream):
            # FFmpeg gives a negative duration, as at the end of some Ogg files, as a huge one.
            if packet.duration and packet.duration < 2**31:
                ticks += packet.duration
            packets += 1
            size += packet.size
            _check_length(seconds + ticks * unit)
        # For other formats, FFmpeg's duration may be its own guess from the bit rate.
        kind = container.format.name
        stated = (stream.duration or 0) * unit if kind == "flac" else 0
    if kind == "aac" and (skipped := len(_without_tail(part.data)) - size) > _SKIPPED_BYTES:
        raise RequestError(f"the audio is damaged: {skipped} of its bytes are not AAC", "file")
    if packets < part.stated_frames - _SLACK_FRAMES:
        sizes = f"{packets} of the {part.stated_frames} frames that it states"
        raise RequestError(f"the audio file is cut short: it has {sizes}", "file")
    if ticks * unit < stated - _SLACK_SECONDS:
        sizes = f"{ticks * unit:.1f} of the {stated:.1f} seconds that it states"
        raise RequestError(f"the audio file is cut short: it has {sizes}", "file")
    return seconds + ticks * unit


def _without_tail(data: bytes | bytearray) -> bytes | bytearray:
    """Strip a trailing APE tag, which may have any size, and zero padding."""
    return data.partition(b"APETAGEX")[0].rstrip(b"\0")


def _check_length(seconds: float) -> None:
    if seconds > MAX_SECONDS + _SLACK_SECONDS:
        raise RequestError(f"the audio is longer than {MAX_SECONDS // 60} minutes", "file")


def _decode(part: Part) -> Iterator[Array]:
    """Yield a part's samples as mono blocks at `RATE`."""
    with _open(part) as container:
        frames = _frames(container)
        if container.format.name.startswith(("mov", "matroska")):
            frames = _fill_gaps(frames, (container.start_time or 0) / 1e6)
        elif container.format.name in _GREATEST_GAP:
            frames = _refuse_gaps(frames, _GREATEST_GAP[container.format.name])
        # The rate and the channels may change in the middle of a stream.
        for _, alike in groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
            yield from _mix_down(_resample(alike))


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    """Yield the decoded frames of the audio track. Only tags and padding may fail to decode."""
    import av

    stream = _track(container)
    is_bare = container.format.name in ("mp3", "aac", "mpeg")
    failure, junk = None, bytearray()  # since the last frame
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            failure = error
            junk += bytes(packet)
            continue
        if failure and frames and packet.size:
            allowed = _JUNK_BYTES + _SLACK_FRAMES * packet.size if is_bare else 0
            if len(junk.partition(b"APETAGEX")[0]) > allowed:
                raise failure
            failure, junk = None, bytearray()
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            _check_frame(frame)
            yield frame
    # A stream that was stopped ends in half a frame.
    if failure and len(_without_tail(junk)) > _LAST_JUNK_BYTES:
        raise failure


def _check_frame(frame: "AudioFrame") -> None:
    if frame.sample_rate < _SLOWEST_RATE:
        raise RequestError(f"a rate of {frame.sample_rate} Hz cannot carry speech", "file")
    if frame.sample_rate > _FASTEST_RATE:
        raise RequestError(f"a rate of {frame.sample_rate} Hz is past the limit of 2 MHz", "file")
    if frame.layout.nb_channels > _MOST_CHANNELS:
        raise RequestError(f"the audio has more than {_MOST_CHANNELS} channels", "file")


def _refuse_gaps(frames: Iterable["AudioFrame"], greatest: float) -> Iterator["AudioFrame"]:
    """Refuse a jump in the frames' times, the only sign that FFmpeg dropped damaged frames."""
    now = math.inf
    for frame in frames:
        if frame.time is not None:
            if (gap := frame.time - now) > greatest:
                raise RequestError(f"the audio is damaged: {gap:.2f} seconds are missing", "file")
            now = frame.time
        now += frame.samples / frame.sample_rate
        yield frame


def _fill_gaps(frames: Iterable["AudioFrame"], start: float) -> Iterator["AudioFrame"]:
    """Put silence where a track starts late or pauses, so that subtitles match the picture."""
    import av

    now = start
    for frame in frames:
        _check_length((frame.time or 0) - start)
        while frame.time is not None and frame.time - now > _SLACK_SECONDS:
            count = int(min(frame.time - now, 1) * frame.sample_rate)
            silence = av.AudioFrame(frame.format, frame.layout, count)
            silence.sample_rate = frame.sample_rate
            zero = b"\x80" if frame.format.name.startswith("u8") else b"\x00"
            for plane in silence.planes:
                plane.update(zero * plane.buffer_size)
            now += count / frame.sample_rate
            yield silence
        now += frame.samples / frame.sample_rate
        yield frame


def _resample(frames: Iterable["AudioFrame"]) -> Iterator[Array]:
    """Resample frames to `RATE`, in blocks `[channels, samples]` of one second."""
    import av

    resampler = av.AudioResampler("flt", rate=RATE, frame_size=RATE)

    def feed(frame: "AudioFrame | None") -> Iterator[Array]:
        for block in resampler.resample(frame):
            yield block.to_ndarray().reshape(block.samples, -1).T

    for frame in frames:
        frame.pts = None  # the samples simply follow each other
        yield from feed(frame)
    yield from feed(None)


def _mix_down(blocks: Iterable[Array]) -> Iterator[Array]:
    """Average the channels, after inverting any that would cancel the loudest."""
    signs = np.ones(1, np.float32)
    for block in blocks:
        if not np.abs(block).max(initial=0) < 1e6:
            raise RequestError("the audio holds samples that are not finite", "file")
        if len(block) == 1:
            yield block[0]
            continue
        block = np.ascontiguousarray(block)
        centred = block - block.mean(axis=1, keepdims=True)
        norms = np.sqrt(np.square(centred).sum(axis=1))
        loudest = norms.argmax()
        shared = (centred * centred[loudest]).sum(axis=1)
        # A sign changes only on clear evidence, since each change makes a click.
        is_clear = np.abs(shared) > _CORRELATED * norms * norms[loudest]
        signs = np.broadcast_to(signs, len(block))
        signs = np.where(is_clear, np.sign(shared) * signs[loudest], signs)
        yield (block * signs[:, None]).mean(axis=0)
