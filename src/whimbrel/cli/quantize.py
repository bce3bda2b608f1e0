"""`whimbrel quantize`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from whimbrel.cli.terminal import note, progress
from whimbrel.core.text_file import read_text


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="A Hugging Face name or a folder, in float.")
    add("out_dir", type=Path, metavar="OUT_DIR", help="The folder to create.")
    meaning = "Calibrate on this, not on the model's own text."
    add("--calibration", type=Path, metavar="TEXT_FILE", help=meaning)
    meaning = "Inputs to a scale: 32, 64 or 128. Default: the largest that fits."
    add("--group-size", type=int, metavar="N", help=meaning)
    add("--revision", metavar="NAME", help="A branch, tag or commit of a model on huggingface.co.")
    add("--download-dir", metavar="NAME", help="The cache for downloads.")


def run(args: Namespace) -> None:
    """Quantise a model to 4 bits, and write it as a standard AWQ checkpoint."""
    from whimbrel.checkpoint import Source
    from whimbrel.quantize import Job
    from whimbrel.quantize.output import check_target

    check_target(args.out_dir)  # a mistake should not wait for the download
    text = None if args.calibration is None else read_text(args.calibration)
    job = Job(
        args.model, args.group_size, Source(args.revision, args.download_dir), writes=text is None
    )
    job.run(args.out_dir, text, progress)
    note(f"wrote {args.out_dir} with groups of {job.group_size}")
