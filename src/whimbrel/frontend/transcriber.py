"""Transcribes a recording with Whisper: schedules its windows, retries loops, drops noise."""

import math
from collections import Counter, deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from statistics import fmean

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.errors import RequestError
from whimbrel.core.memory import reserve
from whimbrel.core.request import Limits
from whimbrel.core.sampling import SamplingParams
from whimbrel.frontend.processor import InputProcessor
from whimbrel.frontend.whisper_prompts import Attempt, Decoding, Detection, Phrase, Prompts
from whimbrel.media.activity import FRAME, FRAMES_PER_SECOND
from whimbrel.media.sound import RATE, read_sound, require_decoder
from whimbrel.media.spectrogram import HOP, log_mel
from whimbrel.media.transcript import Segment, Transcript
from whimbrel.media.windows import Recording

Groups = Iterator[list[Decoding]]

_WINDOWS_AT_ONCE = 16
_FEATURE_COPIES = 3  # of a window's: ours, the engine's, and the message between them
_LEAST_ROOM = 16  # tokens of context that an answer needs
_TOKENS_PER_SECOND = 30  # more than anyone says in any script, so that a loop is stopped early
_LEAST_PROGRESS = FRAMES_PER_SECOND // 2  # from one window to the next, so that they end
_PROMPTED_ATTEMPTS = 2  # later ones go without the prompt, which may be what the model repeats
_UNHEARD_FRAMES = 30  # of activity after the last phrase, which are worth a window of their own
_INVENTED_LOGPROB = -1.5  # less likely text is hardly ever right
_GARBLED_LOGPROB = -0.6  # a less likely phrase may be in another language than its window
_SHORTEST_PASSAGE = 2 * FRAMES_PER_SECOND  # whose language can be told

# These four are the values that Whisper was published with.
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_LOOP_RATIO = 2.4
_NO_SPEECH_PROB = 0.6
_UNSURE_LOGPROB = -1.0


class Transcriber:
    """Turns sound files into Whisper requests, and their outputs into transcripts.

    Create it before the weights load, so that a missing audio decoder is reported early.
    """

    def __init__(self, checkpoint: Checkpoint, processor: InputProcessor) -> None:
        self._checkpoint, self._processor = checkpoint, processor
        if checkpoint.config.get("model_type") == "whisper":
            require_decoder()

    def start(
        self,
        data: bytes,
        limits: Limits,
        *,
        language: str | None = None,
        prompt: str | None = None,
        temperature: float = 0.0,
        decoding_seconds: float = math.inf,
    ) -> tuple[Transcript, Groups]:
        """Check and decode a sound file, and return its transcript with the requests that fill it.

        Run each group of requests to its end before asking for the next. The transcript is whole
        when the groups run out. `prompt` is text that is taken to come before each window.
        """
        if not limits.encoder_input_bytes:
            raise RequestError("this model takes no audio: transcribing needs Whisper", "model")
        language = self._prompts.language(language)
        earlier = self._prompts.earlier_text(prompt, limits.context)
        params = SamplingParams(temperature=temperature, max_tokens=_LEAST_ROOM)
        limits.check([*earlier, 0], params, bytes(limits.encoder_input_bytes))
        samples = read_sound(data, decoding_seconds)
        bins = self._checkpoint.config.get("num_mel_bins", 80)
        frames = limits.encoder_input_bytes // 4 // bins
        work = _Transcription(
            prompts=self._prompts,
            recording=Recording(samples, longest=frames * HOP // FRAME),
            features_shape=(frames, bins),
            language=language,
            earlier=earlier,
            temperature=temperature,
            room=limits.context - len(earlier) - 1,
        )
        work.waiting += work.recording.windows()
        at_once = min(len(work.waiting), _WINDOWS_AT_ONCE)
        reserve(at_once * _FEATURE_COPIES * limits.encoder_input_bytes, "its audio", "file")
        transcript = Transcript(language, len(samples) / RATE, [])
        return transcript, work.fill(transcript)

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self._checkpoint, self._processor)


@dataclass(kw_only=True)
class _Transcription:
    """The state of one recording's transcription.

    Each window is handled by a generator, which yields a request and resumes once it has finished.
    """

    prompts: Prompts
    recording: Recording
    features_shape: tuple[int, int]  # the encoder's frames and mel bins
    language: str | None
    earlier: list[int]
    temperature: float
    room: int  # tokens for an answer
    waiting: deque[range] = field(default_factory=deque)
    passed_over: set[range] = field(default_factory=set)  # windows that the model skipped once
    segments: list[Segment] = field(default_factory=list)

    def fill(self, transcript: Transcript) -> Groups:
        running: list[Iterator[Decoding]] = []
        while True:
            decodings = {window: each for window in running if (each := next(window, None))}
            while self.waiting and len(decodings) < _WINDOWS_AT_ONCE:
                window = self._transcribe(self.waiting.popleft())
                decodings[window] = next(window)
            if not decodings:
                break
            running = list(decodings)
            yield list(decodings.values())
        transcript.segments = sorted(self.segments, key=lambda each: each.start)
        transcript.language = self.language or _main_language(transcript.segments)

    def _transcribe(self, window: range) -> Iterator[Decoding]:
        detection, attempt = yield from self._decode(window)
        is_invented = window in self.passed_over and attempt.avg_logprob < _INVENTED_LOGPROB
        if is_invented or _is_noise(detection, attempt):
            return
        phrases = self._keep_phrases(window, attempt)
        for is_garbled, group in groupby(phrases, lambda each: _logprob([each]) < _GARBLED_LOGPROB):
            passage = list(group)
            may_differ = is_garbled and not self.language and len(passage) < len(phrases)
            if not (may_differ and (yield from self._decode_alone(passage, window, detection))):
                self.segments += [self._segment(it, window, detection, attempt) for it in passage]

    def _decode_alone(
        self, passage: list[Phrase], around: range, theirs: Detection
    ) -> Generator[Decoding, None, bool]:
        """Decode a passage alone, and keep the result if it is likelier and in another language."""
        window = around[passage[0].start : passage[-1].end]
        if len(window) < _SHORTEST_PASSAGE:
            return False
        detection, attempt = yield from self._decode(window)
        is_whole = attempt.phrases and not (attempt.ran_out or _loops(attempt))
        if detection.language == theirs.language or not is_whole or _is_noise(detection, attempt):
            return False
        if _logprob(attempt.phrases) <= _logprob(passage):
            return False
        phrases = self._keep_phrases(window, attempt)
        self.segments += [self._segment(each, window, detection, attempt) for each in phrases]
        return True

    def _keep_phrases(self, window: range, attempt: Attempt) -> list[Phrase]:
        """Return the phrases to keep, and queue the rest of the window if they do not cover it."""
        # Whisper sometimes writes on into the silence that pads a window.
        phrases = [each for each in attempt.phrases if each.start < len(window) + FRAMES_PER_SECOND]
        if attempt.ran_out:
            phrases = [each for each in phrases if each.end is not None]
            if not phrases:
                self.waiting += self.recording.split(window)
        if phrases and (end := phrases[-1].end) is not None:
            self._queue_rest(window[max(end, _LEAST_PROGRESS) :], attempt)
        return phrases

    def _queue_rest(self, rest: range, attempt: Attempt) -> None:
        """Queue the sound after the last phrase: Whisper may stop early, as at a new language."""
        is_unfinished = attempt.ran_out or attempt.expects_more
        if is_unfinished or self.recording.active_frames(rest) > _UNHEARD_FRAMES:
            windows = list(self.recording.windows(rest))
            self.waiting += windows
            if not attempt.ran_out:
                self.passed_over.update(windows)

    def _decode(self, window: range) -> Generator[Decoding, None, tuple[Detection, Attempt]]:
        """Decode a window, and again at rising temperatures for as long as its text loops."""
        prompts = self.prompts
        features = log_mel(self.recording.sound(window), *self.features_shape).tobytes()
        limit = min(self.room, _TOKENS_PER_SECOND * (len(window) // FRAMES_PER_SECOND + 2))
        detection = None
        if self.earlier or self.temperature:  # a prompt would sway the detection, as would chance
            yield (decoding := prompts.detect(features, self.language))
            detection = prompts.read_detection(decoding[1])
        attempts: list[Attempt] = []
        warmer = [each for each in _TEMPERATURES if each > self.temperature]
        for temperature in [self.temperature, *warmer]:
            seed = None if self.temperature else len(attempts)  # greedy calls stay repeatable
            params = SamplingParams(temperature=temperature, seed=seed, max_tokens=limit)
            language = detection.language if detection else self.language
            earlier = self.earlier if len(attempts) < _PROMPTED_ATTEMPTS else []
            yield (decoding := prompts.decode(features, earlier, language, params))
            detection = detection or prompts.read_detection(decoding[1])
            attempts.append(attempt := prompts.read_attempt(decoding[1]))
            if not _loops(attempt) or _is_noise(detection, attempt):
                break
        assert detection
        return detection, _best(attempts)

    def _segment(
        self, phrase: Phrase, window: range, detection: Detection, attempt: Attempt
    ) -> Segment:
        end = len(window) if phrase.end is None else min(phrase.end, len(window))
        start = min(phrase.start, end - 1)
        return Segment(
            start=(window.start + start) / FRAMES_PER_SECOND,
            end=min((window.start + end) / FRAMES_PER_SECOND, self.recording.duration),
            text=phrase.text,
            tokens=phrase.tokens,
            language=detection.language,
            seek=window.start * FRAME // HOP,
            temperature=attempt.temperature,
            avg_logprob=attempt.avg_logprob,
            compression_ratio=attempt.compression_ratio,
            no_speech_prob=detection.no_speech_prob,
        )


def _logprob(phrases: list[Phrase]) -> float:
    return fmean(logprob for phrase in phrases for logprob in phrase.logprobs)


def _loops(attempt: Attempt) -> bool:
    return attempt.compression_ratio > _LOOP_RATIO


def _is_noise(detection: Detection, attempt: Attempt) -> bool:
    """Whether a window holds no speech: its `no_speech_prob` is high and its text is doubtful."""
    if attempt.avg_logprob < _INVENTED_LOGPROB:
        return detection.no_speech_prob > 0.5
    is_runaway = _loops(attempt) and attempt.ran_out
    is_doubtful = attempt.avg_logprob < _UNSURE_LOGPROB or is_runaway
    return detection.no_speech_prob > _NO_SPEECH_PROB and is_doubtful


def _best(attempts: list[Attempt]) -> Attempt:
    """Choose the last attempt if it is plausible, or else the first complete one.

    If higher temperatures give only unlikely text, the speaker really did repeat themselves.
    """
    last = attempts[-1]
    if not _loops(last) and last.avg_logprob >= _UNSURE_LOGPROB:
        return last
    return next((each for each in attempts if not each.ran_out), last)


def _main_language(segments: list[Segment]) -> str | None:
    frames: Counter[str] = Counter()
    for segment in segments:
        frames[segment.language] += round((segment.end - segment.start) * FRAMES_PER_SECOND)
    return max(frames, key=frames.__getitem__, default=None)
