"""`whimbrel pull`."""

from argparse import ArgumentParser, Namespace

from whimbrel.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    meaning = "A Hugging Face name, or NAME:Q4_K_M for GGUF."
    parser.add_argument("model", metavar="MODEL", help=meaning)
    parser.add_argument("--revision", metavar="NAME", help="A branch, tag or commit.")
    options.add_download_dir(parser)


def run(args: Namespace) -> None:
    """Download a model, or bring its copy up to date, and print where it is."""
    from whimbrel.checkpoint import Source, pull_checkpoint
    from whimbrel.models import read_config

    source = Source(args.revision, args.download_dir)
    print(pull_checkpoint(args.model, source, lambda shapes: read_config(shapes.config)))
