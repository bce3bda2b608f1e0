"""`whimbrel check`."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from dataclasses import replace

from whimbrel.cli import options
from whimbrel.cli.parser import in_range
from whimbrel.cli.terminal import byte_size, note
from whimbrel.core.settings import EngineSettings

_MEAN_SHARE = 0.1  # of the tolerance; a fault that is small but everywhere shows in the mean


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    meaning = (
        "The largest difference of a logprob. A mean may be a tenth. "
        "Default: 2 with quantised weights or an FP8 cache, else 1, or 0.02 in float32."
    )
    parser.add_argument("--tolerance", type=in_range(float, 0), metavar="X", help=meaning)
    meaning = "Only say whether the model is supported and what memory it needs, from its config."
    parser.add_argument("--config-only", action="store_true", help=meaning)
    options.add_engine_flags(parser)


def run(args: Namespace) -> None:
    """Compare logprobs, at several batch sizes and lengths, with the exact float32 path."""
    settings = options.engine_settings(args)
    if args.config_only:
        _check_config(args.model, settings)
    else:
        _check_logprobs(args.model, settings, args.tolerance)


def _check_config(model: str, settings: EngineSettings) -> None:
    from whimbrel.checkpoint import Source, open_config
    from whimbrel.loader.device import open_backend
    from whimbrel.loader.estimate import estimate
    from whimbrel.loader.support import check_with_draft

    checkpoint = open_config(model, Source.of(settings))
    config = check_with_draft(checkpoint.config, settings)
    checkpoint.check_format()
    with closing(open_backend(settings, checkpoint)) as ops:
        needs, free = estimate(checkpoint, config, settings, ops), ops.free_memory()
    least = needs.weights + needs.per_request
    whole = least + needs.per_token * needs.context
    each = f" on each of {settings.tp} ranks" if settings.tp > 1 else ""
    fixed = f", and {byte_size(needs.per_request)} for each request" if needs.per_request else ""
    if free < least:
        verdict = "which is too little"
    elif free < whole:
        verdict = f"which is enough for at most {(free - least) // needs.per_token} tokens"
    else:
        verdict = "which is enough" + " for one rank" * (settings.tp > 1)
    print(f"supported: {checkpoint.config['model_type']}")
    print(f"weights: at least {byte_size(needs.weights)}{each}")
    print(f"cache: {byte_size(needs.per_token)} for each token{fixed}")
    print(f"total: at least {byte_size(whole)}{each}, with one request of {needs.context} tokens")
    print(f"free: {byte_size(free)} ({ops.description}), {verdict}")


def _check_logprobs(model: str, settings: EngineSettings, tolerance: float | None) -> None:
    from whimbrel.bench.accuracy import compare, default_tolerance, start_exact
    from whimbrel.executor.starting import start_engine
    from whimbrel.loader.support import open_model

    # Calibration depends on the arithmetic under test, so the two would get different weights.
    settings = replace(settings, calibrate=False)
    checkpoint = open_model(model, settings)
    if tolerance is None:
        tolerance = default_tolerance(checkpoint, settings)
    # The engine under test comes first, so that its flags are refused without a wait.
    with (
        closing(start_engine(model, checkpoint, settings)) as engine,
        closing(start_exact(model, settings)) as exact,
    ):
        note("scoring the passages in float32 on the CPU")
        print(f"{'streams':>7}  {'prompt tokens':>13}  {'answers':>7}  {'worst':>7}  {'mean':>7}")
        failures = 0
        for row in compare(engine, exact, checkpoint):
            is_close = row.worst <= tolerance and row.mean <= _MEAN_SHARE * tolerance
            failures += not is_close
            lengths = f"{row.shortest} to {row.longest}" if row.streams > 1 else row.longest
            answers = "greedy" if row.greedy else "given"
            figures = f"{row.streams:7}  {lengths:>13}  {answers:>7}  {row.worst:7.4f}"
            figures += f"  {row.mean:7.4f}"
            print(figures if is_close else f"{figures}  too large", flush=True)
    limits = f"{tolerance:g} at worst and {_MEAN_SHARE * tolerance:g} on average"
    if failures:
        print(f"failed: in {failures} of these, logprobs differ by more than {limits}")
        raise SystemExit(1)
    print(f"passed: logprobs differ by no more than {limits}")
