"""`whimbrel perplexity`."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from whimbrel.cli import options
from whimbrel.cli.parser import in_range
from whimbrel.cli.terminal import note, progress
from whimbrel.core.errors import SettingsError
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.text_file import read_text


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("text_file", type=Path, metavar="TEXT_FILE", help="The text to score.")
    meaning = "The tokens in each window."
    parser.add_argument("--context", type=in_range(int, 2), default=512, metavar="N", help=meaning)
    options.add_engine_flags(parser)


def run(args: Namespace) -> None:
    """Score a text in whole, separate windows, and print the perplexity last."""
    text, context = read_text(args.text_file), args.context
    with options.open_llm(args) as llm:
        if context > llm.max_model_len:
            raise SettingsError(f"--context is {context}, but the limit is {llm.max_model_len}")
        tokens = llm.tokenize(text, add_special_tokens=False)
        windows, left_out = divmod(len(tokens), context)
        if not windows:
            raise SettingsError(
                f"{args.text_file} has {len(tokens)} tokens, fewer than one window of {context}: "
                "lower --context"
            )
        note(f"{windows} windows of {context} tokens; the last {left_out} tokens are left out")
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        logprobs: list[float] = []
        with progress("windows", windows) as advance:
            for start in range(0, windows * context, context):
                (result,) = llm.generate(tokens[start : start + context], params, use_tqdm=False)
                rows = zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True)
                logprobs += [row[token].logprob for token, row in rows if row]
                advance()
    mean = math.fsum(logprobs) / len(logprobs)
    print(f"scored tokens: {len(logprobs)}")
    print(f"perplexity: {math.exp(-mean):.4f}")
