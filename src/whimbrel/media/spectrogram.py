"""The log-mel spectrogram that Whisper was trained on."""

import math
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from whimbrel.media.sound import RATE
from whimbrel.ops.tensor import Array

HOP = 160  # samples from one frame to the next
_WINDOW = 400
_DECADES = 8  # of power below the loudest, which are kept

# Slaney's scale is linear up to 1 kHz, and logarithmic above.
_BREAK_HZ, _BREAK_MEL, _LOG_STEP = 1000, 15, math.log(6.4) / 27


def log_mel(samples: Array, frames: int, bins: int) -> Array:
    """Compute a float32 spectrogram `[frames, bins]`, padding the samples with silence."""
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), _WINDOW // 2, "reflect")
    taper = np.hanning(_WINDOW + 1)[:-1].astype(np.float32)
    spectra = np.fft.rfft(sliding_window_view(padded, _WINDOW)[::HOP][:frames] * taper)
    power = np.square(spectra.real) + np.square(spectra.imag)
    # Not a matrix product, which would wake BLAS's threads beside the engine's.
    mel = np.stack([(power[:, band] * weights).sum(axis=1) for band, weights in _filters(bins)], 1)
    level = np.log10(np.maximum(mel, 1e-10))
    scaled: Array = (np.maximum(level, level.max() - _DECADES) + 4) / 4
    return scaled.astype(np.float32)


@cache
def _filters(bins: int) -> list[tuple[Array, Array]]:
    """Return the mel filter bank: for each triangle, its FFT bins and their weights."""
    mels = np.linspace(0, _BREAK_MEL + math.log(RATE / 2 / _BREAK_HZ) / _LOG_STEP, bins + 2)
    above = _BREAK_HZ * np.exp((mels - _BREAK_MEL) * _LOG_STEP)
    edges = np.where(mels < _BREAK_MEL, mels * _BREAK_HZ / _BREAK_MEL, above)
    hertz, filters = np.fft.rfftfreq(_WINDOW, 1 / RATE), []
    for corners in sliding_window_view(edges, 3):
        weights = np.interp(hertz, corners, [0, 2 / (corners[2] - corners[0]), 0])
        filters.append((np.flatnonzero(weights), weights[weights > 0].astype(np.float32)))
    return filters
