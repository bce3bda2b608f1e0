"""`whimbrel bench`."""

import json
import os
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from whimbrel.cli import options
from whimbrel.cli.parser import in_range
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import EngineSettings

if TYPE_CHECKING:
    from whimbrel.bench.load import LoadReport
    from whimbrel.bench.model import Figure


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="Print JSON, not a table.")
    load = parser.add_argument_group("loading a server")
    load.add_argument("--url", help="Load this OpenAI-compatible server.")
    add_count = partial(load.add_argument, type=in_range(int, 1), metavar="N")
    add_count("--concurrency", help="Requests open at once. Default: 1.")
    add_count("--requests", help="Requests in all. Default: 4 × concurrency.")
    add_count("--prompt-tokens", help="Each prompt's length. Default: 128.")
    add_count("--max-tokens", help="Each answer's length. Default: 128.")
    load.add_argument(
        "--api-key", metavar="KEY", help="The server's API key. Default: WHIMBREL_API_KEY."
    )
    options.add_engine_flags(parser)


def run(args: Namespace) -> None:
    """Time prefill, decode and batched decode beside this machine's limits, or load a server."""
    load = options.given(
        concurrency=args.concurrency,
        requests=args.requests,
        words=args.prompt_tokens,
        max_tokens=args.max_tokens,
    )
    if args.url is not None:
        if options.engine_settings(args) != EngineSettings():
            raise SettingsError("engine flags do not go with --url: give them to the server")
        api_key = args.api_key
        if api_key is None:
            api_key = os.environ.get("WHIMBREL_API_KEY") or None
        report = _load_server(args.url, api_key, args.model, **load)
        print(json.dumps(asdict(report), indent=2) if args.json else _load_table(report))
        return
    if args.model is None or load:
        raise SettingsError("give a MODEL to time, or a --url to load; only a load takes its sizes")
    from whimbrel.bench.model import measure

    with options.open_llm(args) as llm:
        figures = measure(llm)
    print(json.dumps(list(map(asdict, figures)), indent=2) if args.json else _table(figures))


def _load_server(
    url: str,
    api_key: str | None,
    model: str | None,
    concurrency: int = 1,
    requests: int | None = None,
    words: int = 128,
    max_tokens: int = 128,
) -> "LoadReport":
    import uvloop

    from whimbrel.bench.client import Client
    from whimbrel.bench.load import first_model, fresh_prompt, run_load

    client = Client(url, api_key)
    prompts = [fresh_prompt(words) for _ in range(requests or 4 * concurrency)]
    name = model or uvloop.run(first_model(client))
    return uvloop.run(run_load(client, name, prompts, max_tokens, concurrency))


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
