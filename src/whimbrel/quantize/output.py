"""Writes a checkpoint folder that appears only when it is complete."""

import errno
import json
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.sentence_files import PIPELINE, SETTINGS_FILES
from whimbrel.core.errors import SettingsError
from whimbrel.ops.tensor import Array

SHARD_BYTES = 1 << 29  # a shard is held in memory until it is full
_PARTIAL = ".partial-"
_COPIED = (
    "LICENSE*",
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.*",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer*",
    "vocab.json",
)


def check_target(target: Path) -> Path:
    """Check that `target` can become the new folder, and return its absolute path."""
    try:
        target = target.expanduser().resolve()
        if target.exists() and (not target.is_dir() or not _is_empty(target)):
            raise SettingsError(f"{target} exists and is not an empty folder")
    except OSError as error:
        raise SettingsError(f"cannot write {target}: {error.strerror}") from error
    return target


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a hidden folder, which becomes `target` on success and is otherwise removed.

    A `target` that exists stays the same folder, with its mode and owner, and gets the files.
    """
    target = check_target(target)
    name = _PARTIAL + secrets.token_hex(4)
    staging = target / name if target.exists() else target.parent / f".{target.name}{name}"
    try:
        staging.mkdir(parents=True)
        yield staging
    except BaseException as error:
        shutil.rmtree(staging, ignore_errors=True)
        if not isinstance(error, OSError | SafetensorError):
            raise
        reason = getattr(error, "strerror", None) or error
        raise SettingsError(f"cannot write {target}: {reason}") from error
    try:
        _publish(staging, target)
    except OSError as error:
        raise SettingsError(
            f"the model in {staging} is complete, but cannot become {target}: {error.strerror}"
        ) from error


def _publish(staging: Path, target: Path) -> None:
    if not target.exists():
        staging.rename(target)
        return
    if not _is_empty(target):
        raise OSError(errno.ENOTEMPTY, "it is no longer empty")
    # The config goes last, since a folder without one is no model.
    for path in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):
        shutil.move(path, target / path.name)
    staging.rmdir()


def _is_empty(folder: Path) -> bool:
    """Whether it holds nothing but the unfinished work of this or a killed run."""
    return all(path.name.startswith(_PARTIAL) for path in folder.iterdir())


def write_settings(folder: Path, source: Path, config: Json) -> None:
    for pattern in *_COPIED, *SETTINGS_FILES:
        for path in filter(Path.is_file, source.glob(pattern)):
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    _write_json(folder / "config.json", {key: it for key, it in config.items() if key != PIPELINE})


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Array]]) -> None:
    shards: list[tuple[Path, list[str]]] = []
    total = 0
    for shard in _in_shards(tensors):
        path = folder / f"{len(shards)}.safetensors"
        save_file(shard, path, metadata={"format": "pt"})
        # safetensors makes the file private, whatever the umask.
        path.chmod(folder.stat().st_mode & 0o666)
        shards.append((path, list(shard)))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(shards) == 1:
        shards[0][0].rename(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, (path, names) in enumerate(shards, 1):
        final = path.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        files |= dict.fromkeys(names, final.name)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    _write_json(folder / "model.safetensors.index.json", index)


def _in_shards(tensors: Iterable[tuple[str, Array]]) -> Iterator[dict[str, Array]]:
    shard: dict[str, Array] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = np.ascontiguousarray(tensor)
        size += tensor.nbytes
    yield shard


def _write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
