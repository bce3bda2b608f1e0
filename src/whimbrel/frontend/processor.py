"""Turns texts and conversations into requests for the engine."""

import itertools
import operator
import os
import random
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from whimbrel.checkpoint import Checkpoint
from whimbrel.checkpoint.base import text_config
from whimbrel.checkpoint.tokenizer_files import named_tokens
from whimbrel.core.errors import CheckpointError, ContextExceeded, RequestError, SettingsError
from whimbrel.core.grammar import Grammar
from whimbrel.core.request import MediaSpan, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.frontend.borders import message_borders
from whimbrel.frontend.images import ImageProcessor, ImagePrompt
from whimbrel.frontend.request_state import RequestState
from whimbrel.text.chat import Chat
from whimbrel.text.chat_format import ChatFormat
from whimbrel.text.control_tokens import ControlTokens, Escaper
from whimbrel.text.detokenizer import Detokenizer
from whimbrel.text.generation_defaults import sampling_defaults
from whimbrel.text.grammar import calls_grammar
from whimbrel.text.infill import infill_prompt
from whimbrel.text.lark import Rules
from whimbrel.text.replies import ReplyFormat
from whimbrel.text.strict import answer_or_calls, strict_grammar
from whimbrel.text.template import built_in_templates, given_templates, named_templates
from whimbrel.text.thinking import after_reasoning, thinking_budget
from whimbrel.text.tokenizer import Tokenizer

_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the choices of nearby seeds do not overlap
_TAG = re.compile(r"<[^\s<>]{2,}>")


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt, and what is known of its answer."""

    tokens: list[int]
    text: str | None = None  # unless it was given as ids
    opens_turn: bool = False  # the answer is a text of its own, not the rest of this one
    reply: ReplyFormat | None = None  # of a chat
    grammar: Grammar | None = None
    binds_answer: bool = False  # the chat's grammar does more than hold calls to their schemas
    max_tokens: int | None = None  # for a request that sets no limit
    borders: tuple[int, ...] = ()  # as in `Request`
    end_tokens: tuple[int, ...] = ()  # that end this answer, beside the model's own
    media: tuple[MediaSpan, ...] = ()

    def stopping_at(self, params: SamplingParams) -> Self:
        """Return a copy whose grammar forbids the stop tokens of `params` until it has matched."""
        if not (self.grammar and params.stop_token_ids):
            return self
        stop_tokens = tuple(map(int, params.stop_token_ids))
        return replace(self, grammar=replace(self.grammar, stop_tokens=stop_tokens))


class _TurnEnd(NamedTuple):
    tokens: list[int]
    text: str | None = None  # a tag that the vocabulary has no token for


class InputProcessor:
    """A checkpoint's tokenizer, chat template and sampling defaults."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        chat_template: str | os.PathLike[str] | None = None,
        settings: EngineSettings | None = None,
    ) -> None:
        settings = settings or EngineSettings()
        description = checkpoint.tokenizer_json()
        self._tokenizer = None if description is None else Tokenizer(description)
        self._config = config = checkpoint.tokenizer_config()
        self.special_tokens = named_tokens(config)
        self._formats: dict[str, ChatFormat] = {}  # by the template's source
        self._control_tokens: dict[ChatFormat, ControlTokens] = {}
        self.request_ids = itertools.count()
        self.images = ImageProcessor(settings)
        self._model_type = str(checkpoint.config.get("model_type"))
        self._vocab_size = text_config(checkpoint.config).get("vocab_size")

        self._seeds = None if settings.seed is None else random.Random(int(settings.seed))
        self._template_variables = settings.default_chat_template_kwargs or {}
        recommended = checkpoint.generation_config if settings.generation_config == "auto" else {}
        self.defaults = sampling_defaults(recommended) | settings.sampling_overrides()
        self._max_new_tokens: int | None = self.defaults.get("max_tokens")
        if self._max_new_tokens is not None:
            self.defaults["max_tokens"] = None  # it gives way to the context, so each prompt has it

        # Some checkpoints name the end of a turn only in the tokenizer's settings.
        self._engine_end_tokens = checkpoint.end_tokens
        eos = self._drawable_ids([self.special_tokens.get("eos_token", "")])
        self._plain_end_tokens = sorted(checkpoint.end_tokens.union(eos))

        if chat_template:
            self._sources = given_templates(chat_template)
        else:
            own = named_templates(config.get("chat_template"))
            self._sources = own or built_in_templates(self._model_type)
        try:
            if chat_template:
                self._chat_format(tools=False).check()  # a useless one should stop the start
            if settings.require_tool_format:
                self._chat_format(tools=True).require("tool calls")
            if settings.require_reasoning_format:
                self._chat_format(tools=False).require("reasoning")
        except RequestError as error:
            raise SettingsError(str(error)) from error

    @property
    def end_tokens(self) -> list[int]:
        """Every token that ends a turn."""
        return self._turn_end.tokens

    def end_tokens_of(self, prompt: Prompt) -> list[int]:
        """The tokens that end an answer to `prompt`. Turn ends count in a chat or a grammar."""
        usual = self.end_tokens if prompt.reply or prompt.grammar else self._plain_end_tokens
        return [*usual, *prompt.end_tokens]

    @property
    def template(self) -> str:
        """The source of the chat template. Empty if there is none."""
        return self._sources.get("default", "")

    @property
    def can_reason(self) -> bool:
        with suppress(RequestError, CheckpointError):  # a chat reports these
            return self._chat_format(tools=False).can_reason
        return False

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            message = "this model has no tokenizer.json, so it takes and gives only token ids"
            raise RequestError(message, "prompt")
        return self._tokenizer

    def tokenizer_json(self) -> str | None:
        return self._tokenizer.to_json() if self._tokenizer else None

    def prompt(self, given: str | Iterable[int], limit: int, *, special: bool = True) -> Prompt:
        """Prepare a text or token ids. A text far past `limit` tokens is refused early."""
        if isinstance(given, str):
            self._check_length(given, limit)
            return self._prompt(self.tokenizer.encode(given, special=special), limit, text=given)
        with suppress(TypeError):
            if not isinstance(given, bytes) and bool not in map(type, ids := list(given)):
                return self._prompt(list(map(operator.index, ids)), limit)
        raise RequestError("a prompt must be a string or a list of token ids", "prompt")

    def with_images(self, given: ImagePrompt, limit: int, *, special: bool = True) -> Prompt:
        """Prepare a text or token ids that hold a placeholder for each image."""
        plain = self.prompt(given.prompt, limit, special=special)
        if not (pictures := self.images.load(given.sources, limit)):
            return plain
        if plain.text is None:
            tokens = self.images.expand_ids(plain.tokens, pictures)
        else:
            tokens = self.tokenizer.encode(
                self.images.expand(plain.text, pictures), special=special
            )
        media = self.images.place(tokens, pictures)
        return self._prompt(tokens, limit, text=plain.text, media=media)

    def infill(self, prefix: object, suffix: str, limit: int, *, special: bool = True) -> Prompt:
        """Prepare a prompt whose answer is the text between `prefix` and `suffix`."""
        if not isinstance(prefix, str):
            raise RequestError("suffix needs a prompt that is text, not token ids", "suffix")
        text, ends = infill_prompt(self.tokenizer, prefix, suffix)
        prompt = self.prompt(text, limit, special=special)
        return replace(prompt, end_tokens=tuple(self._drawable_ids(ends)))

    def truncated(self, prompt: Prompt, params: SamplingParams, limit: int) -> Prompt:
        """Cut the start of `prompt`, if `params.truncate_prompt_tokens` asks for that."""
        if (count := params.truncate_prompt_tokens) == -1:
            answer = params.max_tokens  # one that could never fit is not worth the whole prompt
            count = limit - (1 if answer is None or answer >= limit else answer)
        if count is None or count >= len(prompt.tokens):
            return prompt
        if prompt.media:
            message = "truncate_prompt_tokens cannot cut a prompt that has images"
            raise RequestError(message, "truncate_prompt_tokens")
        cut = self._prompt(prompt.tokens[-count:], limit)
        return replace(prompt, tokens=cut.tokens, max_tokens=cut.max_tokens, text=None, borders=())

    def chat(
        self, chat: Chat, limit: int, grammar: Grammar | None = None, *, find_borders: bool = False
    ) -> Prompt:
        """Render and tokenise a chat. `grammar` binds the answer, which a tool call may replace."""
        if self._template_variables:
            chat = replace(chat, variables={**self._template_variables, **chat.variables})
        if chat.tool_choice == "required":
            several = chat.parallel_tool_calls and chat.tool_name is None
            grammar = calls_grammar(chat.callable_functions(), several=several)
        form = self._chat_format(tools=bool(chat.tools), given=chat.templates)
        control = self._control_tokens_of(form)
        escape = Escaper(control, limit)
        chat = self.images.mark(chat)
        text, reply = form.write(chat, escape=escape)
        given = self.images.load(chat.images.sources, limit) if chat.images else []
        text, pictures = self.images.expand_chat(chat, text, given)
        binds_answer, grammar = grammar is not None, self._reply_grammar(grammar, reply)

        shown = control.restore(text) if escape.found else text
        self._check_length(shown, limit)
        # The template writes its own BOS.
        tokens = (
            control.encode(text) if escape.found else self.tokenizer.encode(text, special=False)
        )
        opens_turn = not chat.continue_final_message
        prompt = self._prompt(
            tokens,
            limit,
            text=shown,
            opens_turn=opens_turn,
            reply=reply,
            grammar=grammar,
            binds_answer=binds_answer,
            media=self.images.place(tokens, pictures),
        )
        if not (find_borders and 0 < len(tokens) <= limit):
            return prompt

        def write(later: Chat) -> str:
            return self.images.expand_chat(later, form.write(later)[0], given)[0]

        return replace(prompt, borders=message_borders(chat, write, self.tokenizer, shown, tokens))

    def with_thinking_budget(self, prompt: Prompt, params: SamplingParams) -> Prompt:
        """Return `prompt` with the budget of `params` in its grammar, if that can take effect."""
        tokens, field = params.thinking_token_budget, "thinking_token_budget"
        if tokens is None or tokens < 0:
            return prompt
        if prompt.reply is None:
            raise RequestError(f"{field} needs a chat, whose template marks the reasoning", field)
        if params.max_tokens is not None and tokens + 1 >= params.max_tokens:
            return prompt  # no answer could follow, and a constraint slows every step
        must_answer = prompt.binds_answer
        budget = thinking_budget(int(tokens), prompt.reply, self.tokenizer, must_answer=must_answer)
        if budget is None:
            return prompt
        return replace(prompt, grammar=replace(prompt.grammar or Grammar("", field), budget=budget))

    def request_states(
        self,
        prompt: Prompt,
        params: SamplingParams,
        cache_salt: str | None = None,
        adapter_digest: bytes | None = None,
    ) -> list[RequestState]:
        """Create the state, with the engine's request, for each of the `params.n` choices."""
        if params.max_tokens is not None and params.min_tokens > params.max_tokens:
            message = f"min_tokens is {params.min_tokens}, but max_tokens is {params.max_tokens}"
            raise RequestError(message, "min_tokens")
        if params.allowed_token_ids and prompt.grammar:
            message = f"allowed_token_ids and {prompt.grammar.field} both constrain the answer"
            raise RequestError(f"{message}: give one", "allowed_token_ids")
        bad_words = self._encode_bad_words(params.bad_words or ())
        changes: dict[str, Any] = {"n": 1, "structured_outputs": None}
        if params.max_tokens is None:
            changes["max_tokens"] = prompt.max_tokens
        if prompt.grammar and prompt.grammar.is_json:
            changes["stop"] = None
        more = [it for it in self.end_tokens_of(prompt) if it not in self._engine_end_tokens]
        if more and not params.ignore_eos:
            changes["stop_token_ids"] = [*(params.stop_token_ids or ()), *more]
        if params.seed is None and self._seeds:
            params = replace(params, seed=self._seeds.getrandbits(64))
        states = []
        for index in range(params.n):
            if params.seed is not None:
                changes["seed"] = (int(params.seed) + index * _SEED_STRIDE) % 2**64
            own = replace(params, **changes)
            request = Request(
                next(self.request_ids),
                prompt.tokens,
                own,
                cache_salt,
                media=prompt.media,
                adapter_digest=adapter_digest,
                borders=prompt.borders,
                bad_words=bad_words,
            )
            states.append(self._request_state(request, prompt))
        return states

    def _encode_bad_words(self, words: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        """The tokens of each word, as it is spelled with a space before it and without."""
        spellings = dict.fromkeys(space + word.lstrip(" ") for word in words for space in ("", " "))
        if spellings and not self.has_tokenizer:
            raise RequestError("bad_words needs a tokenizer, and this model has none", "bad_words")
        encoded = (self.tokenizer.encode_continuation(text) for text in spellings)
        return tuple(tuple(tokens) for tokens in encoded if tokens)

    def _prompt(self, tokens: list[int], limit: int, **fields: Any) -> Prompt:
        if self._max_new_tokens is not None:
            fields["max_tokens"] = max(0, min(self._max_new_tokens, limit - len(tokens)))
        return Prompt(tokens, **fields)

    def _check_length(self, text: str, limit: int) -> None:
        if self.tokenizer.is_far_longer(text, limit):
            past = f"far past the context limit of {limit} tokens"
            raise ContextExceeded(f"a prompt of {len(text)} characters is {past}", "prompt", limit)

    def _request_state(self, request: Request, prompt: Prompt) -> RequestState:
        if (tokenizer := self._tokenizer) is None:
            if request.params.stop_strings:
                raise RequestError("stop needs a tokenizer, and this model has none", "stop")
            return RequestState(request, None)
        if not request.params.detokenize:
            return RequestState(request, None)
        markers = prompt.reply.markers if prompt.reply else ()
        drops_space = prompt.opens_turn and tokenizer.adds_space
        skips = request.params.skip_special_tokens
        pieces = tokenizer.visible_pieces(markers) if skips else tokenizer.pieces
        detokenizer = Detokenizer(pieces, drops_space=drops_space)
        # A grammar over the whole answer decides by itself where that ends.
        is_free = prompt.reply and (not prompt.binds_answer or prompt.reply.has_strict_tools)
        turn_end = self._turn_end.text if is_free and not request.params.ignore_eos else None
        hidden = tokenizer.hidden_tokens(markers) if skips else {}
        return RequestState(request, detokenizer, prompt.reply, hidden, turn_end)

    def _reply_grammar(self, answer: Grammar | None, reply: ReplyFormat) -> Grammar | None:
        """Let the model reason before `answer` or call in its place, and enforce strict tools."""
        if answer is None:
            return strict_grammar(reply, self._rules("tools")) if reply.has_strict_tools else None
        if reply.functions and not reply.is_forced_call:
            answer = answer_or_calls(answer, reply, self._rules("tools"))
            if reply.has_channels:  # reasoning is one of its options
                return answer
        return after_reasoning(answer, reply, self.tokenizer, self._rules(answer.field))

    def _rules(self, field: str) -> Rules:
        return Rules(self._opaque_tokens, self.end_tokens, field)

    @cached_property
    def _opaque_tokens(self) -> dict[str, int]:
        """The tokens that llguidance treats as special, and so never matches by their text."""
        special = self.tokenizer.special_tokens
        return {
            text: id
            for text, id in self.tokenizer.added_tokens.items()
            if (id in special or (text[0], text[-1]) == ("<", ">")) and self._is_drawable(id)
        }

    @cached_property
    def _turn_end(self) -> _TurnEnd:
        """What ends a turn, read from the template too: fine-tunes often keep stale configs."""
        known = self._plain_end_tokens
        try:
            form = self._chat_format(tools=False)
            control = self._control_tokens_of(form)
        except (RequestError, CheckpointError):  # a chat reports these, and other prompts work
            return _TurnEnd(known)
        tokens, text = set(known), None
        for ending in form.turn_endings():
            if not set(known).isdisjoint(self.tokenizer.encode(ending, special=False)):
                continue
            if token := control.pattern.match(ending):
                tokens.update(self._drawable_ids([token[0]]))
            elif tag := _TAG.match(ending):
                text = tag[0]
        return _TurnEnd(sorted(tokens), text)

    def _drawable_ids(self, texts: list[str]) -> list[int]:
        ids = [self._tokenizer.token_id(text) for text in texts] if self._tokenizer else []
        return [id for id in ids if id is not None and self._is_drawable(id)]

    def _is_drawable(self, token: int) -> bool:
        """False for a token that was added to the tokenizer alone."""
        return not isinstance(self._vocab_size, int) or token < self._vocab_size

    def _control_tokens_of(self, form: ChatFormat) -> ControlTokens:
        """As in transformers: special tokens, and the added tokens that the template writes."""
        if form not in self._control_tokens:
            added, listed = self.tokenizer.added_tokens, self._config.get("chat_control_tokens")
            if isinstance(listed, list):
                texts = {text for text in added if text in listed}
            else:
                written = form.own_text
                texts = {text for text in added if text in written and not text.isspace()}
            texts.update(self.tokenizer.special_tokens.values())
            self._control_tokens[form] = ControlTokens(self.tokenizer, texts)
        return self._control_tokens[form]

    def _chat_format(self, *, tools: bool, given: Mapping[str, str] | None = None) -> ChatFormat:
        sources = given or self._sources
        source = sources.get("tool_use" if tools and "tool_use" in sources else "default")
        if source is None:
            raise RequestError(
                "this model has no chat template: give one with --chat-template, or send a plain "
                "prompt (--raw, /v1/completions, LLM.generate)",
                "messages",
            )
        if source not in self._formats:
            escapes_all = bool(self._config.get("sanitize_control_tokens"))
            self._formats[source] = ChatFormat(
                source, self.special_tokens, escapes_all=escapes_all, model_type=self._model_type
            )
        return self._formats[source]
