"""`whimbrel batch`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whimbrel.cli import options
from whimbrel.cli.files import read_damaged_text
from whimbrel.cli.terminal import note, progress
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import EngineSettings

if TYPE_CHECKING:
    from whimbrel.server.batch import Output


@options.with_engine_flags
def batch(
    model: options.Model,
    *,
    input_file: Annotated[Path, typer.Option("-i", "--input-file", help="Requests, as JSONL.")],
    output_file: Annotated[Path, typer.Option("-o", "--output-file", help="Results, as JSONL.")],
    served_model_name: options.ServedName = None,
    chat_template: options.ChatTemplate = None,
    flags: options.Flags,
) -> None:
    """Answer an OpenAI batch file. Running it again resumes where it stopped."""
    import asyncio

    from whimbrel.checkpoint import open_checkpoint
    from whimbrel.models import find_model
    from whimbrel.server.batch import Origin, Output, answer_lines, read_lines
    from whimbrel.server.service import open_service

    settings, template = EngineSettings(**flags), options.read_template(chat_template)
    name = served_model_name or model
    lines = read_lines(read_damaged_text(input_file), input_file, name)
    if output_file.exists() and output_file.samefile(input_file):
        raise SettingsError("the output must not be the input file")
    checkpoint = open_checkpoint(model, settings.load_format, find_model)
    with closing(Output(output_file, Origin.of(checkpoint, settings, name, template))) as output:
        missing = output.resume(lines)
        if done := len(lines) - len(missing):
            note(f"{done} of {len(lines)} requests are in {output_file} already")
        if output.unstamped_rows:
            note(f"{output.unstamped_rows} rows of an earlier release are matched by id alone")
        output.repair()
        if missing:
            with (
                open_service(model, settings, name, template) as service,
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
