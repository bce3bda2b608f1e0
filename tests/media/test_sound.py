"""Sound files are read to their end, or refused. libsndfile and FFmpeg write them."""

import io
import struct
import wave

import numpy as np
import pytest
import soundfile

from tests.support.speech import hiss, muxed, silence, sound_file, tone
from whimbrel import WhimbrelError
from whimbrel.media import containers, sound
from whimbrel.media.sound import RATE, read_sound

SECONDS = 3
STATE_A_LENGTH = {
    "wav": lambda x: sound_file(x, "WAV", 8000),
    "rf64": lambda x: sound_file(x, "RF64"),
    "flac": lambda x: sound_file(x, "FLAC", 96_000, 2),
    "mp3": lambda x: sound_file(x, "MP3", 44_100, 2),
    "mp3 with a tag": lambda x: muxed(x, "mp3", "libmp3lame", 16_000),
    "m4a": lambda x: muxed(x, "ipod", "aac"),
    "mp4 with a longer video": lambda x: muxed(x, "mp4", "aac", video_seconds=9),
    "webm": lambda x: muxed(x, "webm", "libopus"),
}
STATE_NONE = {
    "piped wav": lambda x: muxed(x, "wav", "pcm_s16le", piped=True),
    "piped flac": lambda x: muxed(x, "flac", "flac", piped=True),
    "piped mp3": lambda x: muxed(x, "mp3", "libmp3lame", piped=True),
    "piped webm": lambda x: muxed(x, "webm", "libopus", piped=True),
    "flac in piped matroska": lambda x: muxed(x, "matroska", "flac", piped=True),
    "flac in ogg": lambda x: muxed(x, "ogg", "flac"),
    "opus": lambda x: muxed(x, "ogg", "libopus"),
    "aac": lambda x: muxed(x, "adts", "aac"),
    "mpeg": lambda x: muxed(x, "mpeg", "mp2"),
}
WRITERS = STATE_A_LENGTH | STATE_NONE | {"vorbis": lambda x: sound_file(x, "OGG", 22_050)}
UNCHECKED = ("wav", "rf64", "piped wav")  # in which any bytes are sound


def seconds(data):
    return len(read_sound(data)) / RATE


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


def noisy_tone(hertz=440):
    return tone(SECONDS, hertz) + hiss(SECONDS)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_is_read_whole_alone_and_joined(kind):
    low, high = (WRITERS[kind](noisy_tone(hertz)) for hertz in (440, 880))
    assert seconds(low) == pytest.approx(SECONDS, abs=0.1)
    joined = read_sound(low + high)
    assert len(joined) / RATE == pytest.approx(2 * SECONDS, abs=0.2)
    assert (pitch(joined[:RATE]), pitch(joined[-RATE:])) == (440, 880)


def test_files_of_different_kinds_and_rates_are_joined():
    kinds = ["vorbis", "opus", "wav", "mp3", "m4a", "piped webm", "flac", "mp3 with a tag"]
    data = b"".join(WRITERS[kind](noisy_tone()) for kind in kinds)
    assert seconds(data) == pytest.approx(len(kinds) * SECONDS, abs=0.3)


def test_a_variable_rate_mp3_with_no_length_frame():
    """It starts at a high bit rate, from which its length would be guessed far too short."""
    samples, file = np.concatenate([hiss(1, 0.2), silence(8), tone(1)]), io.BytesIO()
    soundfile.write(file, samples, RATE, format="MP3", bitrate_mode="VARIABLE", compression_level=0)
    data = file.getvalue()
    data = data[data.index(data[:2], data.index(b"Xing") + 120) :]
    assert seconds(data) == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize("kind", STATE_A_LENGTH)
def test_a_file_shorter_than_it_says_is_refused(kind):
    data = WRITERS[kind](noisy_tone())
    with pytest.raises(WhimbrelError, match="cut short"):
        read_sound(data[: len(data) * 9 // 10])


@pytest.mark.parametrize("kind", STATE_NONE)
def test_a_stream_that_was_stopped_is_read_as_far_as_it_goes(kind):
    data = WRITERS[kind](noisy_tone())
    assert 1.9 < seconds(data[: len(data) * 9 // 10]) < SECONDS


@pytest.mark.parametrize("fill", [bytes, np.random.default_rng(0).bytes], ids=["zeros", "noise"])
@pytest.mark.parametrize("place", [0.4, 0.85])  # the second is in a WebM's last cluster
@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind not in UNCHECKED])
def test_a_hole_is_refused(kind, place, fill):
    data = bytearray(WRITERS[kind](hiss(9)))
    start, size = int(len(data) * place), len(data) // 20
    data[start : start + size] = fill(size)
    with pytest.raises(WhimbrelError, match=r"damaged|cut short"):
        read_sound(bytes(data))


@pytest.mark.parametrize("kind", ["flac", "mp3", "webm"])
def test_a_download_that_never_filled_its_file_is_refused(kind):
    data = WRITERS[kind](hiss(9))
    with pytest.raises(WhimbrelError, match=r"damaged|cut short"):
        read_sound(data[: len(data) * 3 // 4].ljust(len(data), b"\0"))


@pytest.mark.parametrize("kind", ["piped mp3", "piped webm", "aac", "mpeg"])
def test_a_stream_that_was_stopped_may_be_joined_to_another(kind):
    data = WRITERS[kind](noisy_tone())
    stopped = data[: len(data) * 9 // 10]
    assert seconds(stopped + data) == pytest.approx(seconds(stopped) + SECONDS, abs=0.2)


@pytest.mark.parametrize("first", ["opus", "m4a", "webm"])
@pytest.mark.parametrize("second", ["aac", "mpeg"])
def test_a_stream_with_no_signature_is_read_after_another_file(first, second):
    data = WRITERS[first](noisy_tone()) + WRITERS[second](noisy_tone())
    assert seconds(data) == pytest.approx(2 * SECONDS, abs=0.2)


@pytest.mark.parametrize("kind", ["piped mp3", "aac"])
def test_a_large_ape_tag_is_not_damage(kind):
    tag = b"APETAGEX" + np.random.default_rng(0).integers(0, 128, 30_000, np.uint8).tobytes()
    assert seconds(WRITERS[kind](noisy_tone()) + tag) == pytest.approx(SECONDS, abs=0.1)


@pytest.mark.parametrize("size", [0, 3200, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_a_wav_whose_header_was_never_brought_up_to_date(size):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((tone(SECONDS) * 32767).astype("<i2").tobytes())
    data = bytearray(file.getvalue())
    struct.pack_into("<I", data, 4, min(size + 36, 0xFFFFFFFF))
    struct.pack_into("<I", data, 40, size)
    assert seconds(bytes(data)) == SECONDS


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "vorbis"])
@pytest.mark.parametrize("size", [125, 900])
def test_tags_are_not_sound(kind, size):
    frame = b"TIT2" + struct.pack(">IH", size, 0) + b"x" * size
    id3 = b"ID3\3\0\0\0\0" + bytes(divmod(len(frame), 128)) + frame
    old_id3 = b"TAG" + b"x" * 125
    data = id3 + WRITERS[kind](noisy_tone()) + (old_id3 if size == 125 else id3)
    assert seconds(data + data) == pytest.approx(2 * SECONDS, abs=0.3)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame"), ("ipod", "aac")],
)
def test_a_tag_that_is_not_utf8_changes_nothing(container, codec):
    clean = muxed(noisy_tone(), container, codec, title="Cafe noir")
    latin = clean.replace(b"Cafe noir", "Café noir".encode("latin-1"))
    assert latin != clean
    np.testing.assert_array_equal(read_sound(latin), read_sound(clean))


def test_a_track_that_starts_late_keeps_its_place():
    samples = read_sound(muxed(tone(1), "matroska", "flac", delay=4, video_seconds=5))
    assert np.flatnonzero(samples)[0] / RATE == pytest.approx(4, abs=0.11)


@pytest.mark.parametrize("gains", [(1, 1), (1, -1), (-0.9, 1), (1, -1, 1, -1), (1, -0.5, -0.5)])
def test_opposed_channels_do_not_cancel(gains):
    soundfile.write(file := io.BytesIO(), hiss(3)[:, None] * gains, RATE, "FLOAT", format="WAV")
    expected = np.abs(hiss(3)) * np.abs(gains).mean()
    np.testing.assert_allclose(np.abs(read_sound(file.getvalue())), expected, atol=1e-6)


def test_a_speaker_in_each_channel_and_a_wire_that_is_swapped_midway():
    left = np.concatenate([tone(2), hiss(2), hiss(2)])
    right = np.concatenate([tone(2, 700), hiss(2), -hiss(2)])
    soundfile.write(file := io.BytesIO(), np.stack([left, right], 1), RATE, "FLOAT", format="WAV")
    expected = np.concatenate([(tone(2) + tone(2, 700)) / 2, hiss(2), hiss(2)])
    np.testing.assert_allclose(read_sound(file.getvalue()), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["flac", "piped flac", "piped webm"])
def test_overlong_audio_is_refused_before_any_is_decoded(monkeypatch, kind):
    data = WRITERS[kind](noisy_tone())
    monkeypatch.setattr(sound, "MAX_SECONDS", 60)
    monkeypatch.setattr(sound, "_decode", None)
    with pytest.raises(WhimbrelError, match="longer than 1 minutes"):
        read_sound(data * 21)


def test_an_absurd_rate_never_reaches_the_resampler():
    with pytest.raises(WhimbrelError, match="2 MHz"):
        read_sound(sound_file(tone(1), "WAV", 2**27 + 1, resample=False))


def test_decoding_ends_when_its_time_is_up():
    with pytest.raises(WhimbrelError, match="more than 0 s to decode"):
        read_sound(sound_file(tone(1), "WAV"), cpu_seconds=0)


def test_a_gap_counts_towards_the_limit(monkeypatch):
    monkeypatch.setattr(sound, "MAX_SECONDS", 60)
    with pytest.raises(WhimbrelError, match="longer than 1 minutes"):
        read_sound(muxed(tone(1), "matroska", "flac", delay=10**5, video_seconds=1))


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(sound_file(tone(1)))
    with pytest.raises(WhimbrelError, match="is not WAV"):
        read_sound(b"ffconcat version 1.0\nfile other.wav\n")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"RIFF and then nothing", "is damaged"),
        (sound_file(tone(1), "AU"), "is not WAV"),
        (sound_file(silence(0)), "no sound"),
        (sound_file(np.full(999, np.nan)), "not finite"),
        (sound_file(silence(1), rate=500), "cannot carry speech"),
        (sound_file(silence(0.1), channels=65), "more than 64 channels"),
        (sound_file(silence(0.01)) * (containers.MAX_PARTS + 1), "more than 1000 files"),
    ],
    ids=range(8),
)
def test_bad_audio(data, message):
    with pytest.raises(WhimbrelError, match=message):
        read_sound(data)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_mangled_header_gives_sound_or_one_of_our_errors(kind):
    whole, rng = WRITERS[kind](tone(0.3)), np.random.default_rng(0)
    for _ in range(12):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(0, 120, 2)] = rng.integers(0, 256, 2)
        try:
            assert np.isfinite(read_sound(data.tobytes())).all()
        except WhimbrelError as error:
            assert "\n" not in str(error)
