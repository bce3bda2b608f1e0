"""Finds a request's stop strings in its answer, as the text arrives."""

from collections import deque
from collections.abc import Sequence

from whimbrel.text.replies import ReplyFormat, harmony
from whimbrel.text.replies.reader import Reader, Wait


class StopStrings:
    """Passes text on up to the first stop string.

    `stops` apply to the answer alone, and not to reasoning. `markers` are stop strings that
    spell a control token, and apply everywhere. Those in `kept` are passed on too.
    """

    def __init__(
        self,
        stops: Sequence[str],
        markers: Sequence[str],
        form: ReplyFormat,
        kept: Sequence[str] = (),
    ) -> None:
        self.found: str | None = None
        self.is_active = True  # while it is not, stop strings pass as any other text
        self._kept = kept
        self._markers = tuple(markers)
        self._stops = (*stops, *markers)
        self._reader = Reader()
        self._steps = self._channels() if form.has_channels else self._reply(form)
        self._ready: list[str] = []
        self._received = self._passed = 0  # characters
        self._hidden: deque[range] = deque()

    def feed(self, text: str, *, last: bool = False) -> str:
        """Add `text`, and return what can no longer be part of a stop string."""
        self._received += len(text)
        self._reader.text += text
        self._reader.ended = last
        next(self._steps, None)
        ready = "".join(self._ready)
        self._ready.clear()
        return self._without_hidden(ready)

    def feed_hidden(self, token: str) -> str:
        """Add a special token that is never shown, but may be part of a stop string."""
        if not any(token in marker for marker in self._markers):
            return ""
        self._hidden.append(range(self._received, self._received + len(token)))
        return self.feed(token)

    def _reply(self, form: ReplyFormat) -> Wait[None]:
        reader = self._reader
        if form.thinking:
            space = "" if form.is_thinking else (yield from reader.read_whitespace())
            if form.is_thinking or (yield from reader.peek(form.thinking.opener)):
                self._ready.append(space)
                if not (yield from self._pass(self._markers, form.thinking.closer)):
                    return
                self._ready.append((yield from reader.read_whitespace()))  # not yet the answer
            else:
                reader.text = space + reader.text
        yield from self._pass(self._stops)

    def _channels(self) -> Wait[None]:
        while True:
            self._reader.taken = []
            if not (yield from self._pass(self._markers, harmony.MESSAGE)):
                return
            is_reasoning = harmony.ANALYSIS in "".join(self._reader.taken)
            stops = self._markers if is_reasoning else self._stops
            if not (yield from self._pass(stops, *harmony.MESSAGE_ENDS)):
                return

    def _pass(self, stops: tuple[str, ...], *ends: str) -> Wait[bool]:
        """Pass on text through one of `ends`. False if a stop string or the end came first."""
        while marker := (yield from self._reader.stream_until(self._ready.append, *stops, *ends)):
            is_stop = self.is_active and marker in stops
            if not is_stop or marker in self._kept:
                self._ready.append(marker)
            if is_stop:
                self.found = marker
                break
            if marker in ends:
                return True
        return False

    def _without_hidden(self, text: str) -> str:
        start = self._passed
        self._passed += len(text)
        while self._hidden and self._hidden[0].stop <= start:
            self._hidden.popleft()
        for span in reversed(self._hidden):
            text = text[: max(span.start - start, 0)] + text[span.stop - start :]
        return text
