"""`whimbrel embed`."""

import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from whimbrel.cli import options
from whimbrel.cli.parser import in_range
from whimbrel.cli.terminal import note
from whimbrel.core.errors import RequestError, SettingsError
from whimbrel.core.text_file import decode_text, read_text

if TYPE_CHECKING:
    from whimbrel.ops.tensor import Array


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("text_file", metavar="TEXT_FILE", help="One text on each line, or - for standard input.")
    meaning = (
        "A .npy file gets one matrix, and any other a JSON array on each line. Default: stdout."
    )
    add("-o", "--output-file", type=Path, metavar="FILE", help=meaning)
    add("--dimensions", type=in_range(int, 1), metavar="N", help="Keep each vector's first values.")
    add("--prompt-name", metavar="NAME", help="One of the model's own prompts, such as query.")
    meaning = "Cut longer texts to this many tokens, or with -1 to the model's limit."
    add("--truncate-prompt-tokens", type=in_range(int, -1), metavar="N", help=meaning)
    options.add_engine_flags(parser)


def run(args: Namespace) -> None:
    """Write an embedding for each line of a text file."""
    texts, output = _read_lines(args.text_file), args.output_file
    if output:
        _check_output(output, Path(args.text_file))
    with options.open_llm(args) as llm:
        try:
            results = llm.embed(
                texts,
                dimensions=args.dimensions,
                prompt_name=args.prompt_name,
                truncate_prompt_tokens=args.truncate_prompt_tokens,
                use_tqdm=sys.stderr.isatty(),
            )
        except RequestError as error:
            raise SettingsError(_in_command_terms(str(error))) from error
    vectors = [result.outputs.vector for result in results]
    if output is None:
        _write(vectors, sys.stdout.buffer, as_matrix=False)
        return
    try:
        with output.open("wb") as file:
            _write(vectors, file, as_matrix=output.suffix.lower() == ".npy")
    except OSError as error:
        raise SettingsError(f"cannot write {output}: {error.strerror}") from error
    note(f"{len(vectors)} embeddings of {len(vectors[0])} dimensions in {output}")


def _read_lines(name: str) -> list[str]:
    """Blank lines before the last text count too, so that row n of the output is line n."""
    is_piped, source = name == "-", "standard input" if name == "-" else name
    text = decode_text(sys.stdin.buffer.read(), source) if is_piped else read_text(Path(name))
    if not text.strip():
        raise SettingsError(f"{source} has no text")
    return [line.rstrip() for line in text.rstrip().split("\n")]


def _check_output(output: Path, source: Path) -> None:
    """Refuse now what would fail, or do harm, after all the work."""
    if output.exists() and source.exists() and output.samefile(source):
        raise SettingsError("the output must not be the input file")
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise SettingsError(f"cannot write {output}: it must be a file, in a folder open to you")


def _in_command_terms(message: str) -> str:
    message = re.sub(r"^input\[(\d+)\]", lambda found: f"line {int(found[1]) + 1}", message)
    for name in "truncate_prompt_tokens", "prompt_name":
        message = message.replace(name, "--" + name.replace("_", "-"))
    return message


def _write(vectors: Sequence["Array"], file: BinaryIO, *, as_matrix: bool) -> None:
    import msgspec
    import numpy as np

    if as_matrix:
        np.save(file, np.stack(vectors))
    else:
        file.writelines(msgspec.json.encode(vector.tolist()) + b"\n" for vector in vectors)
