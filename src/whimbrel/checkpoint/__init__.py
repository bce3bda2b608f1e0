"""Finds and reads checkpoints: Hugging Face folders, hub names and GGUF files."""

from collections.abc import Callable
from pathlib import Path

from whimbrel.checkpoint.base import Checkpoint, Json
from whimbrel.checkpoint.dummy import DummyCheckpoint
from whimbrel.checkpoint.folder import FolderCheckpoint
from whimbrel.checkpoint.hub import locate
from whimbrel.checkpoint.shapes import ShapeCheckpoint
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import LoadFormat

__all__ = ["Checkpoint", "open_checkpoint", "open_config"]


def open_checkpoint(
    model: str,
    load_format: LoadFormat = "auto",
    check: Callable[[Json], object] | None = None,
    *,
    is_draft: bool = False,
) -> Checkpoint:
    """Open a folder, a GGUF file or a Hugging Face name, downloading what is missing.

    No weights are read yet. None are downloaded if their format is unsupported, or if `check`
    raises for the config.
    """

    def check_settings(folder: Path) -> None:
        checkpoint = FolderCheckpoint(folder)
        if check:
            check(checkpoint.config)
        if load_format != "dummy":
            checkpoint.check_format()

    path = locate(model, weights=load_format != "dummy", check=check_settings, is_draft=is_draft)
    if path.is_dir():
        return DummyCheckpoint(path) if load_format == "dummy" else FolderCheckpoint(path)
    if load_format == "dummy":
        raise SettingsError(f"load_format dummy needs a folder with a config.json, not {path}")
    return _open_gguf(path)


def open_config(model: str) -> Checkpoint:
    """Open a model for its config and its shapes, downloading neither weights nor a tokenizer."""
    path = locate(model, config_only=True)
    return ShapeCheckpoint(path) if path.is_dir() else _open_gguf(path)


def _open_gguf(path: Path) -> Checkpoint:
    from whimbrel.checkpoint.gguf import GgufCheckpoint  # its imports take a tenth of a second

    return GgufCheckpoint(path)
