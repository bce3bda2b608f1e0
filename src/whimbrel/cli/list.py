"""`whimbrel list`."""

from argparse import ArgumentParser, Namespace
from datetime import datetime

from whimbrel.cli import options
from whimbrel.cli.terminal import byte_size


def add_arguments(parser: ArgumentParser) -> None:
    options.add_download_dir(parser)


def run(args: Namespace) -> None:
    """List the models that are downloaded."""
    from whimbrel.checkpoint.downloads import Downloads

    rows = [("NAME", "SIZE", "MODIFIED")]
    for each in Downloads(args.download_dir).all:
        modified = f"{datetime.fromtimestamp(each.modified):%Y-%m-%d %H:%M}"
        name = each.name if each.name.isprintable() else ascii(each.name)
        rows.append((name, byte_size(each.size), modified))
    width = max(len(name) for name, *_ in rows)
    for name, size, modified in rows:
        print(f"{name:<{width}}  {size:>10}  {modified}")
