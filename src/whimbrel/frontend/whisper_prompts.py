"""Builds Whisper's requests from its special tokens, and parses their outputs."""

import math
import re
import zlib
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.errors import RequestError
from whimbrel.core.request import TimestampRules, TokenMask
from whimbrel.core.sampling import SamplingParams
from whimbrel.frontend.processor import InputProcessor, Prompt
from whimbrel.frontend.request_state import RequestState
from whimbrel.media.languages import LANGUAGE_CODES

Decoding = tuple[Prompt, RequestState]
"""One request over one window of sound."""

_ALTERNATIVES = 20  # among which the token for no speech is looked for
_MULTILINGUAL_VOCABULARY = 51_865  # the English-only models have one token fewer
_LATEST_START = 50  # timestamps, which is one second


class Detection(NamedTuple):
    """A window's language and its probability of holding no speech, from the first token."""

    language: str
    no_speech_prob: float


class Phrase(NamedTuple):
    """The text between two timestamp tokens."""

    start: int  # in timestamps, from the window's start
    end: int | None  # None if the answer stopped before the closing timestamp
    text: str
    tokens: list[int]
    logprobs: list[float]  # of its text's tokens


@dataclass(frozen=True)
class Attempt:
    """One decoding of a window."""

    phrases: list[Phrase]
    temperature: float
    avg_logprob: float
    ran_out: bool  # of tokens
    expects_more: bool  # it opened a phrase and left it empty, as Whisper does for a cut one

    @property
    def compression_ratio(self) -> float:
        text = "".join(phrase.text for phrase in self.phrases).strip().encode()
        return len(text) / len(zlib.compress(text))


class Prompts:
    """Builds and parses the requests of one Whisper checkpoint."""

    def __init__(self, checkpoint: Checkpoint, processor: InputProcessor) -> None:
        self._processor = processor
        settings = checkpoint.config | checkpoint.generation_config
        self._start = self._token("startoftranscript")
        end, first = self._token("endoftext"), self._token("notimestamps") + 1
        self._no_speech = first - 2  # whose name differs between tokenizers
        latest = settings.get("max_initial_timestamp_index") or _LATEST_START
        self._rules = TimestampRules(end, first, first + latest)
        self._never = [*(settings.get("suppress_tokens") or ()), *range(end + 1, first)]

        self._languages: dict[str, int] = {}
        if settings.get("is_multilingual", settings["vocab_size"] >= _MULTILINGUAL_VOCABULARY):
            added = [name.strip("<|>") for name in settings.get("lang_to_id") or ()]
            for code in [*LANGUAGE_CODES.values(), *added]:
                if (token := processor.tokenizer.token_id(f"<|{code}|>")) is not None:
                    self._languages[code] = token
        self._codes = {token: code for code, token in self._languages.items()}
        self._own_language = self._named_language(checkpoint) if self._languages else "en"

    def language(self, given: str | None) -> str | None:
        """Check and return the caller's language code, or else the checkpoint's, or else `None`."""
        code, known = given or self._own_language, self._languages or ["en"]
        if code is not None and code not in known:
            whose = "language" if given else "the checkpoint's language"
            message = f"{whose} {code!r:.40} is not one of {', '.join(sorted(known))}"
            raise RequestError(message, "language")
        return code

    def earlier_text(self, text: str | None, context: int) -> list[int]:
        """Encode the caller's prompt as the tokens of what was said before the recording."""
        if not text or not text.strip():
            return []
        text = f" {text.strip()}"
        words = self._processor.prompt(text, context, special=False).tokens
        if len(words) < context // 2 and max(words) >= self._rules.end_of_text:
            pieces = re.split(r"(?<=<)(?=\|)", text)  # so that none spells a special token
            encode = self._processor.tokenizer.encode
            words = [token for piece in pieces for token in encode(piece, special=False)]
        if len(words) >= context // 2:
            message = f"prompt has {len(words)} tokens; the limit is {context // 2 - 1}"
            raise RequestError(message, "prompt")
        return [self._token("startofprev"), *words]

    def detect(self, features: bytes, language: str | None) -> Decoding:
        """Build a one-token request, for `read_detection`."""
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=_ALTERNATIVES)
        return self._decoding([self._start], language, features, params)

    def decode(
        self, features: bytes, earlier: list[int], language: str | None, params: SamplingParams
    ) -> Decoding:
        """Build a request for `read_attempt`. Without `earlier`, it serves `read_detection` too."""
        params = replace(params, logprobs=_ALTERNATIVES)
        return self._decoding([*earlier, self._start], language, features, params)

    def read_detection(self, answer: RequestState) -> Detection:
        logprob = dict(answer.logprobs[0].top).get(self._no_speech, -math.inf)
        return Detection(self._codes.get(answer.tokens[0], "en"), math.exp(logprob))

    def read_attempt(self, answer: RequestState) -> Attempt:
        opening = len(answer.request.mask_schedule) - 1  # the language and the task
        first = self._rules.first
        spans: list[list[int]] = []  # each a timestamp, text, and perhaps another timestamp
        scores = iter(answer.logprobs[opening:])
        for token in answer.tokens[opening:]:
            if token == self._rules.end_of_text:
                break
            if not spans or (len(spans[-1]) > 1 and spans[-1][-1] >= first):
                spans.append([])
            spans[-1].append(token)
        phrases = []
        for span in spans:
            text = self._processor.tokenizer.decode(token for token in span if token < first)
            end = span[-1] - first if span[-1] >= first else None
            words = [each.logprob for each in islice(scores, len(span)) if each.token < first]
            if text.strip():
                phrases.append(Phrase(span[0] - first, end, text, span, words))
        # The first timestamp is left out: the model would often rather write none at all.
        logprobs = [each.logprob for each in answer.logprobs[opening + 1 :]]
        return Attempt(
            phrases,
            temperature=answer.request.params.temperature,
            avg_logprob=sum(logprobs) / max(len(logprobs), 1),
            ran_out=answer.finish_reason == "length",
            expects_more=len(spans) > 1 and len(spans[-1]) == 1,
        )

    def _mask_schedule(self, language: str | None) -> tuple[TokenMask, ...]:
        """Return the token masks for the language, the task and the text.

        Even a known language is sampled and not prompted, since that step also gives
        `no_speech_prob`.
        """
        text = TokenMask(self._never, only=False, timestamps=self._rules)
        if not self._languages:
            return (text,)
        languages = [self._languages[language]] if language else list(self._codes)
        task = TokenMask([self._token("transcribe")], only=True)
        return TokenMask(languages, only=True), task, text

    def _decoding(
        self, tokens: list[int], language: str | None, features: bytes, params: SamplingParams
    ) -> Decoding:
        prompt, masks = Prompt(tokens), self._mask_schedule(language)
        (answer,) = self._processor.request_states(prompt, params)
        answer.request = replace(answer.request, encoder_input=features, mask_schedule=masks)
        return prompt, answer

    def _named_language(self, checkpoint: Checkpoint) -> str | None:
        generation = checkpoint.generation_config
        if isinstance(name := generation.get("language"), str):
            name = name.lower().strip("<|>")
            return LANGUAGE_CODES.get(name, name)
        if "forced_decoder_ids" in generation:
            return self._forced_language(generation["forced_decoder_ids"])
        # OpenAI's multilingual models all force English in config.json, and do not mean it.
        code = self._forced_language(checkpoint.config.get("forced_decoder_ids"))
        return None if code == "en" else code

    def _forced_language(self, forced: object) -> str | None:
        match forced:
            case [[1, int(token)], *_]:
                return self._codes.get(token)
        return None

    def _token(self, name: str) -> int:
        if (token := self._processor.tokenizer.token_id(f"<|{name}|>")) is None:
            raise RequestError(f"this model's tokenizer has no <|{name}|>", "model")
        return token
