"""Finds and reads checkpoints: Hugging Face folders, hub names and GGUF files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from whimbrel.checkpoint.adapter import PeftAdapter
from whimbrel.checkpoint.base import Checkpoint
from whimbrel.checkpoint.dummy import DummyCheckpoint
from whimbrel.checkpoint.folder import FolderCheckpoint
from whimbrel.checkpoint.hub import Preview, locate, preview, pull
from whimbrel.checkpoint.merged import MergedCheckpoint, find_base
from whimbrel.checkpoint.overrides import overridden
from whimbrel.checkpoint.shapes import ShapeCheckpoint
from whimbrel.checkpoint.source import Source
from whimbrel.checkpoint.tekken_file import TEKKEN_FILE
from whimbrel.checkpoint.tensor_files import ADAPTER_CONFIG, has_weights, holds_adapter
from whimbrel.checkpoint.tiktoken_file import TIKTOKEN_FILE
from whimbrel.checkpoint.tokenizer_files import uses_tekken
from whimbrel.core.errors import CheckpointError, SettingsError
from whimbrel.core.extras import require_extra
from whimbrel.core.settings import LoadFormat

__all__ = [
    "Checkpoint",
    "Source",
    "open_adapter",
    "open_checkpoint",
    "open_config",
    "pull_checkpoint",
]


def open_checkpoint(
    model: str,
    load_format: LoadFormat = "auto",
    check: Callable[[Checkpoint], object] | None = None,
    *,
    is_draft: bool = False,
    source: Source = Checkpoint.source,
) -> Checkpoint:
    """Open a folder, a GGUF file or a Hugging Face name, downloading what is missing.

    No weights are read yet. None are downloaded if their format is unsupported, or if `check`
    raises for the model's shapes, as `open_config` gives them. A LoRA adapter is merged into the
    weights beside it, or else into those of the base model that it names.
    """
    tokenizer, is_dummy = _locate_tokenizer(model, source), load_format == "dummy"

    def check_shapes(found: Preview) -> None:
        shapes = _open_shapes(found, source)
        if not is_dummy:
            shapes.check_format()
        if not (tokenizer or is_draft):
            if not isinstance(found, Path):
                shapes.tokenizer_json()
            elif uses_tekken(found):
                require_extra("mistral", TEKKEN_FILE)
        if check:
            check(shapes)

    find = partial(locate, weights=not is_dummy, check=check_shapes, is_draft=is_draft)
    path, adapter = find(model, source), None
    if holds_adapter(path):
        adapter = None if is_dummy else PeftAdapter(path)
        # As in transformers, only a local folder's own weights count: a repository's are often
        # merged already.
        has_own = Path(model).expanduser().exists() and has_weights(path)
        if not ((path / "config.json").exists() and (is_dummy or has_own)):
            path = find_base(path, source, find)
    checkpoint: Checkpoint
    if adapter:
        checkpoint = MergedCheckpoint(path, adapter)
    elif path.is_dir():
        checkpoint = DummyCheckpoint(path) if is_dummy else FolderCheckpoint(path)
    elif is_dummy:
        raise SettingsError(f"load_format dummy needs a folder with a config.json, not {path}")
    else:
        from whimbrel.checkpoint import gguf  # its imports take a tenth of a second

        checkpoint = gguf.GgufCheckpoint(gguf.open_header(path))
    checkpoint.tokenizer_folder = tokenizer
    return _from_source(checkpoint, source)


def open_config(model: str, source: Source = Checkpoint.source) -> Checkpoint:
    """Open a model for its config and its shapes, downloading neither weights nor a tokenizer."""
    return _open_shapes(preview(model, source), source)


def pull_checkpoint(model: str, source: Source, check: Callable[[Checkpoint], object]) -> Path:
    """Download the newest copy of a model, unless its format or `check` refuses its shapes."""

    def check_shapes(found: Preview) -> None:
        (shapes := _open_shapes(found, source)).check_format()
        check(shapes)

    if holds_adapter(path := pull(model, source, check_shapes)):
        find_base(path, source, locate)
    return path


def open_adapter(name: str, source: Source = Checkpoint.source) -> PeftAdapter:
    """Open a LoRA adapter's folder or Hugging Face name. `source` is that of its model."""
    path = locate(name, source.for_another(), is_draft=True)  # like a draft, it needs no tokenizer
    if not path.is_dir():
        raise CheckpointError(f"{path} is a file, but an adapter is a folder in PEFT's format")
    return PeftAdapter(path)


def _open_shapes(found: Preview, source: Source) -> Checkpoint:
    if isinstance(found, Path) and found.is_dir():
        if (found / ADAPTER_CONFIG).exists() and not (found / "config.json").exists():
            found = find_base(found, source, preview)
        return _from_source(ShapeCheckpoint(found), source)
    from whimbrel.checkpoint import gguf

    header = gguf.open_header(found) if isinstance(found, Path) else gguf.fetch_header(found)
    return _from_source(gguf.GgufCheckpoint(header).for_sizing(), source)


def _from_source(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    checkpoint.source = source
    checkpoint.config = overridden(checkpoint.config, source.hf_overrides or {})
    return checkpoint


def _locate_tokenizer(model: str, source: Source) -> Path | None:
    """Return the folder of a tokenizer that is not the model's own."""
    name, revision = source.tokenizer or model, source.tokenizer_revision
    if name == model and revision in (None, source.revision or "main"):
        return None
    try:
        path = locate(name, source.for_another(revision), tokenizer_only=True)
    except CheckpointError as error:
        raise CheckpointError(f"the tokenizer: {error}") from error
    files = "tokenizer.json", TEKKEN_FILE, TIKTOKEN_FILE
    if not any((path / file).exists() for file in files):
        raise CheckpointError(f"the tokenizer {name} is no folder with {' or '.join(files)}")
    return path
