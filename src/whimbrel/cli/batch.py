"""`whimbrel batch`."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from whimbrel.cli import options
from whimbrel.cli.terminal import note, progress
from whimbrel.core.errors import SettingsError
from whimbrel.core.text_file import read_text

if TYPE_CHECKING:
    from whimbrel.server.batch import Output


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    add_file = partial(parser.add_argument, type=Path, required=True, metavar="FILE")
    add_file("-i", "--input-file", help="Requests, as JSONL.")
    add_file("-o", "--output-file", help="Results, as JSONL.")
    options.add_served_names(parser)
    options.add_chat_template(parser)
    options.add_engine_flags(parser, adapters=True)


def run(args: Namespace) -> None:
    """Answer an OpenAI batch file. Running it again resumes where it stopped."""
    import asyncio

    from whimbrel.frontend.process_client import ProcessClient
    from whimbrel.loader.support import open_model
    from whimbrel.server.batch import Origin, Output, answer_lines, read_lines
    from whimbrel.server.service import Shared, open_service

    settings, template = options.engine_settings(args), options.read_template(args.chat_template)
    model, names = args.model, options.served_names(args)
    input_file, output_file = args.input_file, args.output_file
    text = read_text(input_file, errors="surrogateescape")  # a bad byte spoils only its own line
    lines = read_lines(text, input_file, *names, *settings.adapter_paths)
    if output_file.exists() and output_file.samefile(input_file):
        raise SettingsError("the output must not be the input file")
    checkpoint = open_model(model, settings)
    origin = Origin.of(checkpoint, settings, " ".join(names), template)
    with closing(Output(output_file, origin)) as output:
        missing = output.resume(lines)
        if done := len(lines) - len(missing):
            note(f"{done} of {len(lines)} requests are in {output_file} already")
        if output.unstamped_rows:
            note(f"{output.unstamped_rows} rows of an earlier release are matched by id alone")
        output.repair()
        if missing:
            with (
                open_service(ProcessClient(model, settings), names, template, Shared()) as service,
                progress("requests", len(lines), done) as advance,
            ):
                checkpoint.check_unchanged()  # or rows would be stamped with another model
                asyncio.run(answer_lines(service, missing, output, advance))
        output.check_undisturbed()
    _summarize(output, output_file, len(lines))


def _summarize(output: "Output", path: Path, rows: int) -> None:
    note(f"{rows} rows in {path}, of which {len(output.errors)} are errors")
    if output.errors:
        number, message = min(output.errors.items())
        shown = "".join(char if char.isprintable() else " " for char in message[:300])
        note(f"the first error is for line {number}: {shown}")
    if output.cut_answers:
        note(f"{output.cut_answers} answers were cut short by max_tokens or the context limit")
    if len(output.errors) == rows:
        raise SettingsError("every request failed")
