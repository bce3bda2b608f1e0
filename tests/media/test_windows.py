"""Which parts of a recording reach the model."""

from itertools import pairwise

import numpy as np
import pytest

from tests.support.speech import BIRDS, TRAINS, hiss, needs_speech, silence, speech, tone
from whimbrel.media.activity import FRAME, find_activity
from whimbrel.media.windows import Recording


@pytest.mark.parametrize(
    "samples",
    [
        silence(5),
        silence(5) + 0.1,
        hiss(70),
        hiss(1, 1e-5),
        np.cumsum(hiss(10)) / 100,
        tone(10, 50) + tone(10, 150),
        tone(10),
        hiss(10) * np.linspace(0, 1, 160_000),
        np.concatenate([silence(3), hiss(5), silence(3)]),
    ],
    ids=["zeros", "offset", "hiss", "faint hiss", "rumble", "hum", "tone", "fade", "switched on"],
)
def test_steady_sounds_have_no_activity(samples):
    assert not find_activity(samples).any()


@pytest.mark.parametrize("background", [0, 0.002])
def test_a_ticking_clock_has_no_activity(background):
    """whisper-tiny hears "Thank you for watching!" in one."""
    tick = hiss(0.03, 0.2) * np.exp(-np.arange(480) / 64)
    samples = hiss(10, background)
    for start in range(4000, 150_000, 15_900):
        samples[start : start + len(tick)] += tick
    assert not find_activity(samples).any()


@needs_speech
@pytest.mark.parametrize("gain", [1, 1e-5])
def test_a_word_in_louder_noise_is_active_at_any_level(gain):
    word = speech("Yes.")
    samples = hiss(63, 2 * word.std())
    samples[3000 * FRAME - 4000 :][: len(word)] += word  # where two blocks meet
    active = np.flatnonzero(find_activity(samples * gain))
    assert 2980 < active.min() <= active.max() < 3040


@needs_speech
def test_windows_cover_all_speech_and_are_cut_in_pauses():
    talk = np.concatenate([speech(BIRDS), silence(0.5), speech(TRAINS), silence(0.5)] * 6)
    samples = np.concatenate([silence(20), talk, silence(40), speech("Yes.") / 1000])
    *windows, last = Recording(samples, 1500).windows()
    assert windows[0].start == pytest.approx(19.5 * 50, abs=5)
    assert all(500 <= len(window) <= 1500 for window in windows)
    assert all(before.stop == after.start for before, after in pairwise(windows))
    assert all(np.abs(samples[each.stop * FRAME :][:FRAME]).max() < 0.01 for each in windows)
    assert not samples[windows[-1].stop * FRAME : last.start * FRAME].any()
    assert last.stop * FRAME >= len(samples)
