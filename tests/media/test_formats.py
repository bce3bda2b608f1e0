"""A transcript's formats, from the object, the server and the command."""

import io
import subprocess
import sys
from functools import partial

import av
import numpy as np
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionVerbose

from tests.support.serving import serving
from tests.support.speech import (
    BIRDS,
    TRAINS,
    WHISPER,
    hiss,
    muxed,
    needs_speech,
    silence,
    sound_file,
    speech,
)
from whimbrel.media.transcript import Segment, Transcript

ROUTE = "/v1/audio/transcriptions"


def cues(text, kind):
    """The start, end and words of each cue, as FFmpeg reads them."""
    with av.open(io.BytesIO(text.encode()), format={"srt": "srt", "vtt": "webvtt"}[kind]) as file:
        packets = [packet for packet in file.demux() if packet.size]
        return [(p.pts / 1000, (p.pts + p.duration) / 1000, bytes(p).decode()) for p in packets]


def test_subtitles():
    rest = [], "en", 0, 0.0, 0.0, 0.0, 0.0
    segments = [Segment(0, 59.9996, " A\n\nB", *rest), Segment(3661.5, 3662, " <b> & é", *rest)]
    transcript = Transcript("en", 4000, segments)
    assert cues(transcript.render("srt"), "srt") == [(0, 60, "A B"), (3661.5, 3662, "<b> & é")]
    assert cues(transcript.render("vtt"), "vtt")[1] == (3661.5, 3662, "&lt;b&gt; &amp; é")
    assert transcript.render("srt").startswith("1\n00:00:00,000 --> 00:01:00,000\nA B\n\n2\n")
    assert transcript.render("vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:01:00.000\n")


@pytest.fixture(scope="module")
def server():
    with serving(WHISPER, "--device=cpu", "--threads=1") as server:
        yield server
        assert "Traceback" not in server.log


@needs_speech
def test_each_format_through_the_official_client(server):
    samples = np.concatenate([speech(BIRDS), silence(1), speech(TRAINS)])
    given = {"model": "m", "file": ("a.webm", muxed(samples, "webm", "libopus", piped=True))}
    create = partial(server.openai.audio.transcriptions.create, **given)
    verbose = create(response_format="verbose_json", timestamp_granularities=["segment"])
    TranscriptionVerbose.model_validate(verbose.to_dict())
    assert "winter" in verbose.segments[0].text
    assert "London" in verbose.segments[-1].text
    assert (verbose.task, verbose.language) == ("transcribe", "en")
    assert verbose.duration == pytest.approx(len(samples) / 16_000, abs=0.1)

    assert Transcription.model_validate(create().to_dict()).text == verbose.text
    assert create(response_format="text", language="en") == verbose.text + "\n"
    expected = [(round(s.start, 3), round(s.end, 3), s.text.strip()) for s in verbose.segments]
    for kind in ("srt", "vtt"):
        assert cues(create(response_format=kind), kind) == expected


@needs_speech
def test_a_recording_with_no_speech(server):
    file = ("a.wav", sound_file(hiss(10)))
    create = partial(server.openai.audio.transcriptions.create, model="m", file=file)
    verbose = TranscriptionVerbose.model_validate(create(response_format="verbose_json").to_dict())
    assert (verbose.text, verbose.segments, verbose.duration) == ("", [], 10)
    assert (create(response_format="srt"), create(response_format="vtt")) == ("", "WEBVTT\n\n")


@needs_speech
def test_a_recording_that_is_slow_to_decode_is_read_whole(server):
    file = ("a.flac", sound_file(np.zeros(1800_000), "FLAC", 1000, resample=False))
    create = partial(server.openai.audio.transcriptions.create, model="m", file=file)
    assert create(response_format="verbose_json").duration == pytest.approx(1800, abs=0.1)


@needs_speech
def test_mistakes(server):
    file = ("a.wav", sound_file(hiss(1)))
    overlong = sound_file(np.zeros(7201_000), "FLAC", 1000, resample=False)
    mistakes = [
        ("is empty", {"file": ("a.wav", b"")}),
        ("is damaged", {"file": ("a.wav", b"junk" * 99)}),
        ("cut short", {"file": ("a.wav", file[1][:9000])}),
        ("longer than 120 minutes", {"file": ("a.flac", overlong)}),
        ("language 'xx'", {"language": "xx"}),
        ("response_format", {"response_format": "diarized_json"}),
        ("temperature", {"temperature": -1}),
        ("the limit is 223", {"prompt": "word " * 300}),
        ("word timestamps", {"timestamp_granularities": ["word"]}),
        ("word timestamps", {"timestamp_granularities": ["word", "segment"]}),
    ]
    for message, fields in mistakes:
        with pytest.raises(openai.BadRequestError, match=message):
            server.openai.audio.transcriptions.create(**{"model": "m", "file": file} | fields)
    assert server.call(ROUTE, {"file": "a.wav"}).status == 400
    broken = {"content-type": "multipart/form-data; boundary=x"}
    assert server.call(ROUTE, b"--y\r\n", broken).status == 400
    assert server.call("/v1/completions", {"prompt": "Hello"}).status == 400


@needs_speech
def test_the_command(tmp_path):
    (path := tmp_path / "birds.m4a").write_bytes(muxed(speech(BIRDS), "ipod", "aac"))
    command = [sys.executable, "-m", "whimbrel", "transcribe", WHISPER, path, "--device", "cpu"]
    printed = subprocess.check_output([*command, "--response-format", "srt"], text=True)
    ((start, end, text),) = cues(printed, "srt")
    assert (start, end) == pytest.approx((0, len(speech(BIRDS)) / 16_000), abs=0.8)
    assert "winter" in text
