"""`whimbrel perplexity`."""

import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from whimbrel.cli import options
from whimbrel.cli.parser import Parser, in_range
from whimbrel.cli.terminal import note, progress
from whimbrel.core.errors import SettingsError
from whimbrel.core.text_file import read_text

if TYPE_CHECKING:
    from whimbrel.bench.divergence import Predictions
    from whimbrel.llm import LLM


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("text_file", type=Path, metavar="TEXT_FILE", help="The text to score.")
    meaning = "The tokens in each window."
    parser.add_argument("--context", type=in_range(int, 2), default=512, metavar="N", help=meaning)
    meaning = (
        'The engine flags of a reference, such as "--dtype float32", with --model if it is another '
        "model. Also prints the KL divergence from it, and how often the likeliest tokens agree."
    )
    parser.add_argument("--against", metavar="FLAGS", help=meaning)
    options.add_engine_flags(parser)


def run(args: Namespace) -> None:
    """Score a text in whole, separate windows, and print the perplexity last."""
    from whimbrel.bench.divergence import TOP_TOKENS, divergence, top_agreement

    text = read_text(args.text_file)
    against = None if args.against is None else _reference_arguments(args)
    with options.open_llm(args) as llm:
        tokens = llm.tokenize(text, add_special_tokens=False)
        top = min(TOP_TOKENS, llm.vocab_size) if against else 0
        own = _predict(llm, tokens, args, top)
    del llm  # so that the two models are never in memory together
    figures = {"scored tokens": str(len(own.logprobs))}
    if against:
        with options.open_llm(against) as llm:
            if llm.tokenize(text, add_special_tokens=False) != tokens:
                raise SettingsError("the model of --against cuts the text into other tokens")
            reference = _predict(llm, tokens, args, top)
        figures["KL divergence"] = f"{divergence(reference, own):.4f}"
        figures["top-1 agreement"] = f"{top_agreement(reference, own):.4f}"
        figures["reference perplexity"] = f"{reference.perplexity:.4f}"
    for name, figure in (figures | {"perplexity": f"{own.perplexity:.4f}"}).items():
        print(f"{name}: {figure}")


def _reference_arguments(args: Namespace) -> Namespace:
    """Parse `--against`. Only the flags that choose the same model's files carry over."""
    from whimbrel.checkpoint import Source

    parser = Parser(prog="whimbrel perplexity", add_help=False)
    parser.add_argument("--model", default=args.model)
    options.add_engine_flags(parser)
    try:
        words = shlex.split(args.against)
    except ValueError as error:
        raise SettingsError(f"--against cannot be split into words: {error}") from error
    if parser.parse_command(words).model == args.model:
        parser.set_defaults(**{it.name: getattr(args, it.name) for it in fields(Source)})
    against = parser.parse_command(words)
    options.engine_settings(against)  # so that a mistake does not wait for a load
    return against


def _predict(llm: "LLM", tokens: list[int], args: Namespace, top: int) -> "Predictions":
    from whimbrel.bench.divergence import Predictions

    if (context := args.context) > llm.max_model_len:
        raise SettingsError(f"--context is {context}, but the limit is {llm.max_model_len}")
    count, left_out = divmod(len(tokens), context)
    if not count:
        raise SettingsError(
            f"{args.text_file} has {len(tokens)} tokens, fewer than one window of {context}: "
            "lower --context"
        )
    note(f"{count} windows of {context} tokens; the last {left_out} tokens are left out")
    windows = []
    with progress("windows", count) as advance:
        for start in range(0, count * context, context):
            windows.append(Predictions.of(llm, tokens[start : start + context], top))
            advance()
    return Predictions.join(windows)
