"""Voice activity detection: finds the frames of a recording that may hold speech."""

from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from whimbrel.media.sound import RATE
from whimbrel.ops.tensor import Array

FRAMES_PER_SECOND = 50  # a frame is also the step of Whisper's timestamps
FRAME = RATE // FRAMES_PER_SECOND  # samples

_BAND_EDGES = np.array([100, 400, 700, 1000, 1400, 1900, 2500, 3200, 4000, 6000]) * FRAME // RATE
_SMOOTHING = 7  # frames
_LONGEST_SOUND = 101  # frames; a level that lasts longer is background
_RISE = 10 ** (7 / 10)  # in power; steady noise strays less far from its own lows
_CLICK = 3  # frames that a click may touch
_LASTING_RISE = 10 ** (4 / 10)  # that is left without those
_LEAKAGE = 1e-6  # of the loudest band's background, which other bands cannot be told from
_BLOCK = 3000  # frames at a time, which bounds the memory


def find_activity(samples: Array) -> Array:
    """Return a bool for each `FRAME`: whether some frequency band rises above its background.

    Speech rises and falls with its syllables, which silence, hiss, hum and tones do not, and lasts
    longer than a click. Only ratios count, so the answer is the same however quiet the sound is.
    """
    frames, margin = -(-len(samples) // FRAME), _LONGEST_SOUND + _SMOOTHING
    blocks = []
    for start in range(0, frames, _BLOCK):
        first = max(start - margin, 0)
        active = _rises(samples[first * FRAME : (start + _BLOCK + margin) * FRAME])
        blocks.append(active[start - first :][:_BLOCK])
    return np.concatenate(blocks)


def _rises(samples: Array) -> Array:
    frames = np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME)
    if not samples.any():
        return np.zeros(len(frames), bool)
    spectra = np.fft.rfft(frames * np.hanning(FRAME))
    bands = np.add.reduceat(np.square(np.abs(spectra)), _BAND_EDGES, axis=1)[:, :-1]
    nearby = np.sort(neighbours(bands, _SMOOTHING, "reflect"))
    power, lasting = nearby.mean(axis=-1), nearby[..., :-_CLICK].mean(axis=-1)
    # An opening: it follows steps and ramps, and removes every peak shorter than its width.
    lows = neighbours(power, _LONGEST_SOUND).min(axis=-1)
    background = neighbours(lows, _LONGEST_SOUND).max(axis=-1)
    background = np.maximum(background, _LEAKAGE * background.max(axis=1, keepdims=True))
    lasts = neighbours((lasting > _LASTING_RISE * background).any(axis=1), _SMOOTHING).any(axis=1)
    active: Array = (power > _RISE * background).any(axis=1) & lasts
    return active


def neighbours(rows: Array, width: int, mode: Literal["reflect", "edge"] = "edge") -> Array:
    """Return the `width` neighbours of each frame: `[frames, ...]` → `[frames, ..., width]`."""
    padded = np.pad(rows, [(width // 2, width // 2)] + [(0, 0)] * (rows.ndim - 1), mode)
    return sliding_window_view(padded, width, axis=0)
