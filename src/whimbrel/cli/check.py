"""`whimbrel check`."""

from argparse import ArgumentParser, Namespace
from contextlib import closing

from whimbrel.cli import options
from whimbrel.cli.parser import in_range
from whimbrel.cli.terminal import note

_MEAN_SHARE = 0.1  # of the tolerance; a fault that is small but everywhere shows in the mean


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    meaning = (
        "The largest difference of a logprob. A mean may be a tenth. "
        "Default: 2 with quantised weights or an FP8 cache, else 1, or 0.02 in float32."
    )
    parser.add_argument("--tolerance", type=in_range(float, 0), metavar="X", help=meaning)
    options.add_engine_flags(parser)


def run(args: Namespace) -> None:
    """Compare logprobs, at several batch sizes and lengths, with the exact float32 path."""
    from whimbrel.bench.accuracy import compare, default_tolerance, start_exact
    from whimbrel.checkpoint import open_checkpoint
    from whimbrel.executor.starting import start_engine
    from whimbrel.models import find_model

    model, settings = args.model, options.engine_settings(args)
    checkpoint = open_checkpoint(model, settings.load_format, find_model)
    tolerance = args.tolerance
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
