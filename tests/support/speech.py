"""Speech from espeak-ng, noise, and sound files."""

import io
import shutil
import subprocess
from functools import cache

import av
import numpy as np
import pytest
import soundfile
import soxr

WHISPER = "openai/whisper-tiny"
BIRDS = "The birds fly south in the winter, and they come back in the spring."
TRAINS = "The train to London leaves from the second platform at nine."
PARK = "Please remember to bring the red umbrella to the park."
SPANISH = "Buenos días, señoras y señores. Hoy vamos a hablar de la historia de la ciudad."

needs_speech = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


@cache
def speech(text, voice="en-us"):
    """Float32 samples at 16 kHz."""
    data = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "140", "--stdout", text])
    samples, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    return soxr.resample(samples, rate, 16_000) * 0.8


def sound_file(samples, kind="WAV", rate=16_000, channels=1, resample=True):
    buffer = io.BytesIO()
    samples = soxr.resample(samples, 16_000, rate) if resample and rate != 16_000 else samples
    subtype = "FLOAT" if kind == "WAV" else None
    soundfile.write(buffer, np.tile(samples[:, None], channels), rate, subtype, format=kind)
    return buffer.getvalue()


class _Pipe(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *_):
        return -1


def muxed(
    samples, container, codec, rate=48_000, *, piped=False, delay=0, video_seconds=0, title=None
):
    """A file written by FFmpeg. `piped` leaves out the lengths that it would go back to write."""
    file = _Pipe() if piped else io.BytesIO()
    with av.open(file, "w", format=container) as output:
        sound = output.add_stream(codec, rate=rate, layout="mono")
        if title:
            output.metadata["title"] = title
        if video_seconds:
            video = output.add_stream("mpeg4", rate=1, width=16, height=16)
            black = np.zeros((16, 16, 3), np.uint8)
            for _ in range(video_seconds):
                output.mux(video.encode(av.VideoFrame.from_ndarray(black)))
            output.mux(video.encode(None))
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = 16_000, delay * 16_000
        output.mux(sound.encode(frame))
        output.mux(sound.encode(None))
    return file.getvalue()


def silence(seconds):
    return np.zeros(int(seconds * 16_000), np.float32)


def hiss(seconds, level=0.02):
    return np.random.default_rng(0).normal(0, level, int(seconds * 16_000)).astype(np.float32)


def tone(seconds, hertz=440):
    times = np.arange(int(seconds * 16_000)) / 16_000
    return (0.1 * np.sin(2 * np.pi * hertz * times)).astype(np.float32)
