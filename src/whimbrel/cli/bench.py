"""`whimbrel bench`."""

import json
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from whimbrel.cli import options
from whimbrel.cli.parser import in_range
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import EngineSettings

if TYPE_CHECKING:
    from whimbrel.bench.client import Client
    from whimbrel.bench.load import LoadReport
    from whimbrel.bench.model import Figure

_STREAMS = [2**power for power in range(9)]
_LENGTH = 128  # of a prompt, and of an answer


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="Print JSON, not a table.")
    sweep = parser.add_argument_group("throughput against latency")
    sweep.add_argument(
        "--sweep", action="store_true", help="Time MODEL or --url at 1, 2, 4 ... 256 streams."
    )
    sweep.add_argument(
        "--streams", type=_counts, metavar="N,N", help="Sweep these counts, such as 1,8,64."
    )
    load = parser.add_argument_group("loading a server")
    load.add_argument("--url", help="Load this OpenAI-compatible server.")
    load.add_argument(
        "--api-key", metavar="KEY", help="The server's API key. Default: WHIMBREL_API_KEY."
    )
    count = partial(load.add_argument, type=in_range(int, 1), metavar="N")
    count("--concurrency", help="Requests open at once. Default: 1.")
    sizes = parser.add_argument_group("sizes of a load or a sweep")
    count = partial(sizes.add_argument, type=in_range(int, 1), metavar="N")
    count(
        "--requests",
        help="Requests in all, or the fewest for each point. Default: 4 × concurrency, or 4.",
    )
    count("--prompt-tokens", help=f"Each prompt's length. Default: {_LENGTH}.")
    count("--max-tokens", help=f"Each answer's length. Default: {_LENGTH}.")
    options.add_engine_flags(parser)


def _counts(text: str) -> list[int]:
    try:
        return sorted({int(in_range(int, 1, 2**14)(each)) for each in text.split(",")})
    except ValueError:
        raise ArgumentTypeError(f"must be counts such as 1,8,64, not {text!r}") from None


def run(args: Namespace) -> None:
    """Time a model beside this machine's limits, load a server, or sweep the count of streams."""
    if args.url is None and args.model is None:
        raise SettingsError("give a MODEL to time, or a --url to load")
    if args.url is not None and options.engine_settings(args) != EngineSettings():
        raise SettingsError("engine flags do not go with --url: give them to the server")
    if args.sweep or args.streams:
        _sweep(args)
    elif args.url is not None:
        report = _load_server(args)
        print(json.dumps(asdict(report), indent=2) if args.json else _load_table(report))
    elif args.concurrency or args.requests or args.prompt_tokens or args.max_tokens:
        raise SettingsError("only a load (--url) or a sweep (--sweep) takes sizes")
    else:
        from whimbrel.bench.model import measure

        with options.open_llm(args) as llm:
            figures = measure(llm)
        print(json.dumps(list(map(asdict, figures)), indent=2) if args.json else _table(figures))


def _sweep(args: Namespace) -> None:
    if args.concurrency:
        raise SettingsError("a sweep takes --streams, not --concurrency")
    if args.max_tokens == 1:
        raise SettingsError("a sweep times the gaps between tokens: --max-tokens must be 2 or more")
    from whimbrel.bench.load import ServerTarget
    from whimbrel.cli.sweep_report import report_sweep

    lengths = args.prompt_tokens or _LENGTH, args.max_tokens or _LENGTH
    report = partial(
        report_sweep,
        counts=args.streams or _STREAMS,
        requests=args.requests or 4,
        as_json=args.json,
    )
    if args.url is not None:
        report(ServerTarget(*_server(args), *lengths))
        return
    from whimbrel.bench.model import ModelTarget

    with options.open_llm(args) as llm:
        report(ModelTarget(llm, *lengths, replicas=args.dp))


def _server(args: Namespace) -> "tuple[Client, str]":
    """A client for `--url`, and the name of the model to ask for."""
    import uvloop

    from whimbrel.bench.client import Client
    from whimbrel.bench.load import first_model

    api_key = os.environ.get("WHIMBREL_API_KEY") if args.api_key is None else args.api_key
    client = Client(args.url, api_key)
    return client, args.model or uvloop.run(first_model(client))


def _load_server(args: Namespace) -> "LoadReport":
    import uvloop

    from whimbrel.bench.load import fresh_prompt, run_load

    concurrency, words = args.concurrency or 1, args.prompt_tokens or _LENGTH
    prompts = [fresh_prompt(words) for _ in range(args.requests or 4 * concurrency)]
    return uvloop.run(run_load(*_server(args), prompts, args.max_tokens or _LENGTH, concurrency))


def _table(figures: "list[Figure]") -> str:
    width = max(len(figure.work) for figure in figures)
    lines = [f"{'work':<{width}}  {'tokens/s':>10}  {'limit':>10}  {'reached':>7}"]
    for figure in figures:
        line = f"{figure.work:<{width}}  {figure.tokens_per_second:>10,.1f}"
        if figure.limit:
            line += f"  {figure.limit:>10,.1f}  {figure.tokens_per_second / figure.limit:>7.0%}"
        if figure.accept_length:
            line += f"  ({figure.accept_length:.2f} tokens for each verification)"
        lines.append(line)
    return "\n".join(lines)


def _load_table(report: "LoadReport") -> str:
    lines = [
        f"{report.requests} requests, {report.concurrency} at once, in {report.seconds:.2f} s: "
        f"{report.prompt_tokens} tokens in, {report.output_tokens} out",
        f"{'milliseconds':<20}{'median':>10}{'p99':>10}{'worst':>10}",
    ]
    latencies = {
        "time to first token": report.time_to_first_token_ms,
        "gap between tokens": report.gap_between_tokens_ms,
    }
    for name, each in latencies.items():
        if each:
            lines.append(f"{name:<20}{each.median:>10.1f}{each.p99:>10.1f}{each.worst:>10.1f}")
    return "\n".join([*lines, f"throughput: {report.output_tokens_per_second:.1f} tokens/s"])
