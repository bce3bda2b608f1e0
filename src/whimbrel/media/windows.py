"""Cuts a recording into the windows that Whisper is given. A window is a range of frames."""

from collections.abc import Iterator

import numpy as np

from whimbrel.core.errors import RequestError
from whimbrel.media.activity import FRAME, FRAMES_PER_SECOND, find_activity, neighbours
from whimbrel.media.sound import RATE
from whimbrel.ops.tensor import Array

# All in frames.
_LEAD = FRAMES_PER_SECOND // 2  # kept before the first activity
_TAIL = 2 * FRAMES_PER_SECOND  # and after the last
_LONG_PAUSE = 5 * FRAMES_PER_SECOND  # ends a window
_CUT_WITHIN = 5 * FRAMES_PER_SECOND  # of a window's greatest length
_PAUSE = FRAMES_PER_SECOND // 10
_NEARBY = 4 * FRAMES_PER_SECOND // 5 + 1  # around a frame, over which its level is judged

_QUIET = 0.05  # the root mean square of soft vowels, at an ordinary recording level
_SOFTEST = 0.25  # the least that a passage may peak at, against the loud ones of its window
_SPOKEN_SHARE = 0.4  # of the frames nearby that are active, which a click does not reach


class Recording:
    """A recording's samples and voice activity. `longest` is a window's limit, in frames."""

    def __init__(self, samples: Array, longest: int) -> None:
        self._samples, self._longest = samples, longest
        self._active = find_activity(samples)
        self.duration = len(samples) / RATE

    def windows(self, within: range | None = None) -> Iterator[range]:
        """Yield windows over all activity. Long pauses are dropped; cuts fall in short ones."""
        within = range(len(self._active)) if within is None else within
        active = within.start + np.flatnonzero(self._active[within.start : within.stop])
        if not len(active):
            return
        for run in np.split(active, 1 + np.flatnonzero(np.diff(active) > _LONG_PAUSE)):
            start = max(int(run[0]) - _LEAD, within.start)
            stop = min(int(run[-1]) + _TAIL, within.stop)
            while stop - start > self._longest:
                # The last window gets a third of the length, enough to tell its language by.
                latest = min(start + self._longest, stop - self._longest // 3)
                cut = self._quietest(latest - min(_CUT_WITHIN, self._longest // 3), latest)
                yield range(start, cut)
                start = cut
            yield range(start, stop)

    def split(self, window: range) -> list[range]:
        """Split a window at a quiet moment, for when its text does not fit in one answer."""
        if len(window) < FRAMES_PER_SECOND:
            message = f"the model's text does not end, at {window.start / FRAMES_PER_SECOND} s"
            raise RequestError(message, "file")
        third = len(window) // 3
        cut = self._quietest(window.start + third, window.stop - third)
        return [*self.windows(range(window.start, cut)), *self.windows(range(cut, window.stop))]

    def active_frames(self, window: range) -> int:
        return int(self._active[window.start : window.stop].sum())

    def sound(self, window: range) -> Array:
        """Return a window's samples, with quiet speech amplified.

        Whisper takes a quiet window for silence, and skips a quiet speaker beside a loud one.
        """
        samples = self._samples[window.start * FRAME : window.stop * FRAME]
        levels = np.sqrt(self._power(window.start, window.stop))
        active = self._active[window.start : window.stop]
        # A quantile and not the peak, which one click would set.
        loud = np.quantile(levels[active], 0.9) if active.any() else 0
        if not loud:
            return samples
        peaks = neighbours(levels, _NEARBY).max(axis=1)
        is_spoken = (neighbours(active, _NEARBY).mean(axis=1) > _SPOKEN_SHARE) & (peaks > 0)
        gains = np.ones(len(levels))
        gains[is_spoken] = np.maximum(_SOFTEST * loud / peaks[is_spoken], 1)
        gains *= max(_QUIET / loud, 1)
        smooth = np.interp(np.arange(len(samples)) / FRAME - 0.5, np.arange(len(gains)), gains)
        return samples * smooth.astype(np.float32)

    def _quietest(self, start: int, stop: int) -> int:
        power = np.convolve(self._power(start, stop), np.ones(_PAUSE), "valid")
        return start + int(power.argmin()) + _PAUSE // 2

    def _power(self, start: int, stop: int) -> Array:
        samples = self._samples[start * FRAME : stop * FRAME]
        power: Array = np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME).var(axis=1)
        return power
