"""`whimbrel rm`."""

from argparse import ArgumentParser, Namespace

from whimbrel.cli import options
from whimbrel.cli.terminal import byte_size


def add_arguments(parser: ArgumentParser) -> None:
    meaning = "A name that `whimbrel list` shows, or NAME:Q4_K_M for GGUF."
    parser.add_argument("model", metavar="MODEL", help=meaning)
    options.add_download_dir(parser)


def run(args: Namespace) -> None:
    """Remove a downloaded model."""
    from whimbrel.checkpoint.downloads import Downloads

    downloads = Downloads(args.download_dir)
    downloads.remove(download := downloads.find(args.model))
    print(f"removed {download.name} ({byte_size(download.size)})")
