"""A checkpoint whose LoRA adapter is added to the weights as they are read."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from whimbrel.checkpoint.adapter import PeftAdapter
from whimbrel.checkpoint.base import Json, text_config
from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.checkpoint.folder import FolderCheckpoint
from whimbrel.checkpoint.json_file import read_json
from whimbrel.checkpoint.sharding import Share
from whimbrel.checkpoint.source import Source
from whimbrel.checkpoint.tensor_files import ADAPTER_CONFIG, holds_adapter
from whimbrel.checkpoint.tokenizer_files import read_tokenizer_config, read_tokenizer_json
from whimbrel.checkpoint.usage import Usage
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Dense, Weight

logger = logging.getLogger(__name__)

_TIED = {"model.embed_tokens": "lm_head", "lm_head": "model.embed_tokens"}


def find_base(adapter: Path, source: Source, find: Callable[[str, Source], object]) -> Path:
    """Find the folder of the model that an adapter was trained on."""
    config = read_json(adapter / ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    try:
        if not isinstance(name, str):
            raise CheckpointError("base_model_name_or_path is not set")
        path = find(name, source.for_another(revision if isinstance(revision, str) else None))
        if not (isinstance(path, Path) and path.is_dir()) or holds_adapter(path):
            raise CheckpointError(f"{name} is not the folder of a plain model")
    except CheckpointError as error:
        raise CheckpointError(
            f"{adapter} is a LoRA adapter, whose base model cannot be opened: {error}; "
            "name a base model, and give the adapter in --lora-modules"
        ) from error
    return path


class MergedCheckpoint(FolderCheckpoint):
    """The model in `folder` with an adapter, whose own tokenizer and defaults come first."""

    def __init__(self, folder: Path, adapter: PeftAdapter) -> None:
        super().__init__(folder)
        self._adapter, self._merged = adapter, Usage()
        own = read_json(adapter.folder / "generation_config.json", optional=True)
        self.generation_config = own or self.generation_config
        if self.is_quantized:
            logger.warning(
                "the matrices that the adapter changes become floats: "
                "give --quantization to round them, or serve it with --lora-modules"
            )

    @property
    def weight_files(self) -> list[CheckpointFile]:
        return super().weight_files + self._adapter.files

    def fingerprint(self) -> bytes:
        own = repr((self.tokenizer_config(), self.generation_config)).encode()
        return super().fingerprint() + self._adapter.digest() + own

    def check_unchanged(self) -> None:
        super().check_unchanged()
        self._adapter.check_unchanged()

    def skip(self, module: str) -> None:
        super().skip(module)
        self._merged.skip(module)

    def check_all_used(self) -> None:
        super().check_all_used()
        for name in self._merged.unused([*self._adapter.pairs, *self._adapter.whole]):
            raise self._adapter.error(f"the model has no matrix {name:.200}")

    def tokenizer_json(self) -> str | None:
        own = None if self.tokenizer_folder else read_tokenizer_json(self._adapter.folder)
        return own or super().tokenizer_json()

    def tokenizer_config(self) -> Json:
        own = {} if self.tokenizer_folder else read_tokenizer_config(self._adapter.folder)
        return super().tokenizer_config() | own

    def rename(self, translate: Callable[[str], str]) -> None:
        super().rename(translate)
        self._adapter.rename(translate)

    def has(self, module: str) -> bool:
        return super().has(module) or self._is_untied(module)

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        return self._replaced(name, super().array(name, shape))

    def matrix(
        self, module: str, rows: int, columns: int, *, bias: bool = False, only: Share | None = None
    ) -> Weight:
        adapter, name = self._adapter, f"{module}.weight"
        is_absent = self._is_untied(module) and not super().has(module)
        if self._is_untied(module) and name not in adapter.whole and self._keeps_tie():
            name = f"{_TIED[module]}.weight"
        is_changed = module in adapter.pairs or name in adapter.whole
        stored = _TIED[module] if is_absent else module
        weight = super().matrix(stored, rows, columns, bias=bias, only=None if is_changed else only)
        if not is_changed:
            # In the type of its neighbours, with which it is fused.
            is_widened = isinstance(weight, Dense) and module not in _TIED
            return Dense(weight.dequantize(), weight.bias) if is_widened else weight
        merged = Dense(self._replaced(name, weight.dequantize()))
        if module in adapter.pairs:
            self._merged.note(module)
            down, up = adapter.factors(module, (rows, columns))
            np.add(merged.values, up.T @ down, out=merged.values)
        if weight.bias is None:
            return merged
        return replace(merged, bias=self._replaced(f"{module}.bias", weight.bias))

    def _is_untied(self, module: str) -> bool:
        """Whether `module` is a tied embedding or head, of which the adapter changes either."""
        adapter = self._adapter
        return (
            module in _TIED
            and text_config(self.config).get("tie_word_embeddings", not super().has("lm_head"))
            and any(name in adapter.pairs or f"{name}.weight" in adapter.whole for name in _TIED)
        )

    def _keeps_tie(self) -> bool:
        """Whether a tied matrix that the adapter stores in full stands for the other too."""
        return self._adapter.config.ensure_weight_tying or not self._adapter.config.modules_to_save

    def _replaced(self, name: str, values: Array) -> Array:
        """The adapter's full copy of a tensor, if it has one."""
        if name not in self._adapter.whole:
            return values
        self._merged.note(name)
        own = self._adapter.read(self._adapter.whole[name])
        if own.shape != values.shape:
            sizes = f"{list(own.shape)}, but the model's is {list(values.shape)}"
            raise self._adapter.error(f"its {name:.200} is {sizes}")
        return own
