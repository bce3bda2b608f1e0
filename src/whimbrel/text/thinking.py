"""Lets a model reason before a constrained answer, and sets a budget for its reasoning."""

from dataclasses import replace

from whimbrel.core.grammar import Grammar, ThinkingBudget
from whimbrel.text.lark import Rules
from whimbrel.text.replies import ReplyFormat, harmony
from whimbrel.text.strict import harmony_answer
from whimbrel.text.tokenizer import Tokenizer


def after_reasoning(
    answer: Grammar, form: ReplyFormat, tokenizer: Tokenizer, rules: Rules
) -> Grammar:
    """Widen the grammar of an `answer`, so that free reasoning comes first where `form` has it."""
    if form.has_channels:
        start = harmony_answer(rules, rules.nested(answer))
    elif form.thinking and (form.is_thinking or form.may_think):
        opener, closer, _ = form.thinking
        first, last = tokenizer.token_id(opener), tokenizer.token_id(closer)
        if last is not None and (form.is_thinking or first is not None):
            return replace(answer, opener=None if form.is_thinking else first, after=last)
        text = rules.nested(answer)
        start = f"{rules.through(closer)} {text}"
        if not form.is_thinking:
            start = f"{text} | {rules.marker(opener)} {start}"
    else:
        return answer
    return replace(answer, source=rules.grammar(start).source)


def thinking_budget(
    tokens: int, form: ReplyFormat, tokenizer: Tokenizer, *, must_answer: bool
) -> ThinkingBudget | None:
    """Describe a budget of `tokens` for the engine, or return `None` if the model cannot reason.

    `must_answer` says that a grammar binds the answer. Harmony then goes to its final channel.
    """
    if form.has_channels:
        # The next channel is forced too, or the model could start to reason again.
        may_call = form.functions and not must_answer
        channel = f"{harmony.CHANNEL}commentary" if may_call else harmony.FINAL_HEADER
        opener, closer = harmony.ANALYSIS + harmony.MESSAGE, harmony.END
        closing = f"{closer}{harmony.START}assistant{channel}"
    elif form.thinking:
        opener = "" if form.is_thinking else form.thinking.opener
        closer = closing = form.thinking.closer
    else:
        return None
    return ThinkingBudget(tokens, opener, closer, tuple(tokenizer.encode(closing, special=False)))
