"""Reads a Hugging Face checkpoint folder."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from whimbrel.checkpoint import formats, sentence_files
from whimbrel.checkpoint.base import Checkpoint, Json
from whimbrel.checkpoint.digests import FINGERPRINT_SAMPLES, replaced_parts, sampled_digest
from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.checkpoint.formats.stored import StoredModule
from whimbrel.checkpoint.gguf_names import model_files
from whimbrel.checkpoint.json_file import read_json
from whimbrel.checkpoint.sharding import Share
from whimbrel.checkpoint.tekken_file import TEKKEN_FILE
from whimbrel.checkpoint.tensor_files import TensorFiles
from whimbrel.checkpoint.tokenizer_files import (
    read_tokenizer_config,
    read_tokenizer_json,
    uses_tekken,
)
from whimbrel.checkpoint.usage import Usage
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Weight

_FINGERPRINTED = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "quant*_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


class FolderCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files = model_files([path.name for path in folder.glob("*.gguf")])
        if files and not (folder / "config.json").exists():
            raise CheckpointError(
                f"{folder} has no config.json: name a GGUF file, such as {folder / files[0]}"
            )
        self._opened, self._usage = [CheckpointFile(folder / "config.json")], Usage()
        self.config = read_json(folder / "config.json")
        if settings := formats.find_settings(folder, self.config):
            self.config["quantization_config"] = settings
        if pipeline := sentence_files.read_pipeline(folder, self.config):
            self.config[sentence_files.PIPELINE] = msgspec.to_builtins(pipeline)
        self.generation_config = read_json(folder / "generation_config.json", optional=True)

    @cached_property
    def tensors(self) -> TensorFiles:
        tensors = TensorFiles(self.folder, self._usage)
        self._opened += tensors.files.values()
        return tensors

    @property
    def weight_files(self) -> list[CheckpointFile]:
        return list(self.tensors.files.values())

    def fingerprint(self) -> bytes:
        digest = hashlib.blake2b(sampled_digest(self.weight_files, FINGERPRINT_SAMPLES))
        pooling = sentence_files.FILES if sentence_files.PIPELINE in self.config else ()
        for pattern in _FINGERPRINTED + (TEKKEN_FILE,) * uses_tekken(self.folder) + pooling:
            for file in map(CheckpointFile, sorted(self.folder.glob(pattern))):
                digest.update(file.read(0, file.size))
        digest.update(replaced_parts(self))
        return digest.digest()

    def check_format(self) -> None:
        formats.open_format(self.config.get("quantization_config"))

    def check_unchanged(self) -> None:
        for file in self._opened:
            file.check_unchanged()

    def skip(self, module: str) -> None:
        self._usage.skip(module)

    @property
    def stored_names(self) -> dict[str, str]:
        return self.tensors.stored_names

    def unused_tensors(self) -> list[str]:
        return [self.stored_names[name] for name in self._usage.unused(self.stored_names)]

    @property
    def nbytes(self) -> float:
        return self.tensors.nbytes

    @cached_property
    def _format(self) -> formats.Format | None:
        return formats.open_format(self.config.get("quantization_config"))

    def tokenizer_json(self) -> str | None:
        return read_tokenizer_json(self.tokenizer_folder or self.folder)

    def tokenizer_config(self) -> Json:
        return read_tokenizer_config(self.tokenizer_folder or self.folder)

    def image_processor_config(self) -> Json:
        whole = read_json(self.folder / "processor_config.json", optional=True)
        if isinstance(nested := whole.get("image_processor"), dict):
            return nested
        return read_json(self.folder / "preprocessor_config.json", optional=True)

    def has(self, module: str) -> bool:
        return any(module + ending in self.tensors for ending in formats.MATRIX_ENDINGS)

    def vector(self, name: str, length: int) -> Array:
        return self.array(name, (length,))

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        module, _, part = name.rpartition(".")
        return StoredModule(self.tensors, module).read(part, shape).astype(np.float32)

    def module_array(self, folder: str, name: str, shape: tuple[int, ...]) -> Array:
        return TensorFiles(self.folder / folder, Usage()).read(name, shape).astype(np.float32)

    def ids(self, name: str, shape: tuple[int, ...]) -> Array:
        values = self.tensors.read(name, shape)
        if values.dtype.kind not in "iu":
            raise CheckpointError(f"tensor {name} is {values.dtype}, where integers are needed")
        return values.astype(np.int64)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self.tensors.shape(name) if name in self.tensors else None

    def rename(self, translate: Callable[[str], str]) -> None:
        self.tensors.rename(translate)

    def matrix(
        self, module: str, rows: int, columns: int, *, bias: bool = False, only: Share | None = None
    ) -> Weight:
        stored = StoredModule(self.tensors, module, rows, columns, only=only)
        return formats.read_weight(self._format, stored, bias=bias)

    def stacked(
        self, module: str, rows: int, columns: int, place: tuple[int, int], *, transposed: bool
    ) -> Weight:
        stored = StoredModule(self.tensors, module, rows, columns, place, transposed)
        return formats.read_weight(self._format, stored)
