"""The `whimbrel` command. A command imports what it needs when it runs, to start quickly."""

import logging
import os
import sys

import typer

from whimbrel.cli.batch import batch
from whimbrel.cli.bench import bench
from whimbrel.cli.chat import chat
from whimbrel.cli.check import check
from whimbrel.cli.generate import generate
from whimbrel.cli.info import info
from whimbrel.cli.perplexity import perplexity
from whimbrel.cli.quantize import quantize
from whimbrel.cli.serve import serve
from whimbrel.cli.transcribe import transcribe
from whimbrel.core.errors import WhimbrelError

app = typer.Typer(
    help="Run large language models on CPUs and GPUs.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # its tables cut long flag names short
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in generate, chat, serve, batch, bench, check, perplexity, quantize, transcribe, info:
    app.command()(command)


def main() -> None:
    # OpenBLAS starts threads when NumPy is imported, and they would spin beside our pool.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("whimbrel").setLevel(logging.INFO)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="whimbrel")
    except WhimbrelError as error:
        sys.exit(f"error: {error}")
