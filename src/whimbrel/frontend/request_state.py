"""Turns the engine's outputs for one request into text, and ends it at a stop string."""

import time
from collections.abc import Mapping

from whimbrel.core.request import EngineOutput, FinishReason, Request, TokenLogprobs
from whimbrel.text.detokenizer import Detokenizer
from whimbrel.text.replies import ReplyFormat, ReplyParser
from whimbrel.text.stops import StopStrings


class RequestState:
    """One request's tokens as they arrive. They are decoded when read, so feeding is cheap.

    `hidden` are the special tokens that the detokenizer leaves out. `turn_end` is text that ends
    the answer as an end token would.
    """

    def __init__(
        self,
        request: Request,
        detokenizer: Detokenizer | None,
        reply: ReplyFormat | None = None,
        hidden: Mapping[int, str] | None = None,
        turn_end: str | None = None,
    ) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []  # from the second token
        self.cached_tokens = 0
        self.pooled = b""  # as in `EngineOutput`
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.first_token_time = 0.0  # from time.perf_counter(); 0 until it happens
        self.last_token_time = self.finished_time = 0.0
        self.prefill_seconds = 0.0

        self._detokenizer = detokenizer
        self._hidden = hidden or {}
        self._stops = _stop_strings(request, reply or ReplyFormat(), self._hidden, turn_end)
        self._decoded = 0  # tokens
        self._unread: list[str] = []
        # Only to tell whether a hidden token lies inside a call, so it is fed when one comes.
        self._parser = ReplyParser(reply) if reply and reply.functions else None
        self._unparsed: list[str] = []

    @property
    def stop_token(self) -> int | None:
        """The token that ended the answer. It is counted, but its text is usually left out."""
        ended_by_text = self._stops is not None and self._stops.found is not None
        return self.tokens[-1] if self.finish_reason == "stop" and not ended_by_text else None

    def feed(self, output: EngineOutput) -> bool:
        """Add an output, and return whether the answer is complete.

        If a stop string ended it, the caller must cancel the request.
        """
        self.last_token_time = time.perf_counter()
        if not self.first_token_time:
            self.first_token_time = self.last_token_time
            self.prefill_seconds = output.prefill_seconds
            self.cached_tokens, self.pooled = output.cached_tokens, output.pooled
            self.prompt_logprobs = list(output.prompt_logprobs)
        self.tokens += output.tokens
        self.logprobs += output.logprobs
        if output.finish_reason or self._stops:
            self.finish_reason = output.finish_reason
            self._decode()
            if self.finish_reason:
                self.finished_time = time.perf_counter()
                return True
        return False

    def read(self) -> str:
        """The text since the last call."""
        if not self.finish_reason:
            self._decode()
        text = "".join(self._unread)
        self._unread.clear()
        return text

    def _decode(self) -> None:
        if (detokenizer := self._detokenizer) is None:
            return
        params = self.request.params
        hides_last = self.finish_reason == "stop" and not params.include_stop_str_in_output
        start, end = self._decoded, len(self.tokens) - hides_last
        self._decoded = end
        tokens, last = self.tokens[start:end], self.finish_reason is not None
        if not self._stops and (not self._parser or self._hidden.keys().isdisjoint(tokens)):
            self._pass_on(detokenizer.feed(tokens, last=last))
            return
        for index, token in enumerate(tokens, start):
            if self._stops:
                self._stops.is_active = index >= params.min_tokens
            if token not in self._hidden:
                self._pass_on(detokenizer.feed([token]))
            elif self._is_in_call():  # an argument must arrive whole
                self._pass_on(self._hidden[token])
            elif self._stops:
                self._unread.append(self._stops.feed_hidden(self._hidden[token]))
            if self._has_stopped():
                del self.tokens[index + 1 :], self.logprobs[index + 1 :]
                return
        if last:
            self._pass_on(detokenizer.feed((), last=True), last=True)
            self._has_stopped()

    def _pass_on(self, text: str, *, last: bool = False) -> None:
        if self._parser:
            self._unparsed.append(text)
        self._unread.append(self._stops.feed(text, last=last) if self._stops else text)

    def _is_in_call(self) -> bool:
        if self._parser is None:
            return False
        self._parser.feed("".join(self._unparsed))
        self._unparsed.clear()
        return self._parser.in_call

    def _has_stopped(self) -> bool:
        if self._stops is None or (found := self._stops.found) is None:
            return False
        self.finish_reason = "stop"
        self.stop_string = found if found in self.request.params.stop_strings else None
        return True


def _stop_strings(
    request: Request, reply: ReplyFormat, hidden: Mapping[int, str], turn_end: str | None
) -> StopStrings | None:
    stops = request.params.stop_strings
    if not (stops or turn_end):
        return None
    tokens = [*hidden.values(), *reply.markers]
    all_stops = "\0".join(stops)
    spelled = [token for token in tokens if token in all_stops]
    markers = [stop for stop in stops if any(token in stop for token in spelled)]
    kept = stops if request.params.include_stop_str_in_output else ()
    return StopStrings(stops, [*markers, turn_end] if turn_end else markers, reply, kept)
