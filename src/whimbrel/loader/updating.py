"""Overwrites a loaded model's weights, by building it again onto the tensors that it has."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from whimbrel.checkpoint import Checkpoint, open_checkpoint
from whimbrel.checkpoint.in_memory import InMemory
from whimbrel.checkpoint.usage import OPTIONAL_PART
from whimbrel.core.changes import Update
from whimbrel.core.errors import CheckpointError
from whimbrel.core.progress import note_progress
from whimbrel.core.settings import Quantization
from whimbrel.layers.adapters import Adapters
from whimbrel.layers.journal import Build, Entry, MatrixKey, Part, intercepting, loading_hooks
from whimbrel.layers.scope import Scope
from whimbrel.loader.overlay import NewTensors, Overlay, Replacement
from whimbrel.models import read_config
from whimbrel.models.base import ModelConfig
from whimbrel.models.decoder import DecoderConfig
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Dense, Weight

_OTHER_LAYOUT = "the new weights are not in the format of those that were loaded"
# What transformers calls some tensors in memory, and what it calls them in files.
_SPELLINGS = {
    ".mlp.": ".block_sparse_moe.",
    ".router.weight": ".router.layer.weight",
    ".experts.gate_up_proj": ".input_linear.weight",
    ".experts.down_proj": ".output_linear.weight",
    "embed_vision.patch_": "vision_embedder.patch_",
    "embed_vision.pos_": "vision_embedder.pos_",
    ".multimodal_embedder.embedding_projection": ".embedding_projection",
}


class Updater:
    """Checks and applies updates to the model that was built with `scope`.

    `on_stale` is called if recorded steps would no longer be right.
    """

    def __init__(self, scope: Scope, on_stale: Callable[[], None]) -> None:
        self._loaded, self._journal, self._on_stale = scope.checkpoint, scope.journal, on_stale
        self._config = read_config(self._loaded.config)
        self._replaced: dict[MatrixKey, Weight | None] = {}
        self._new: NewTensors | None = None

    def check(self, update: Update) -> None:
        """Raise `CheckpointError` unless all of `update` fits. Nothing changes."""
        if self._config.pools:
            raise CheckpointError("only a model that generates takes new weights")
        new = self._open(update)
        self._rebuild(new, writes=False)
        new.check_all_used()
        self._check_optional_parts(new)
        self._new = new

    def apply(self) -> None:
        """Write the update that was checked last."""
        new, self._new = self._new, None
        assert new
        self._rebuild(new, writes=True)

    def _check_optional_parts(self, new: NewTensors) -> None:
        """Refuse an unknown name in a tower or a draft, which `check_all_used` lets pass.

        A name in the loaded files is known, even if the engine does not run that part.
        """
        known = set(map(_without_wrappers, self._names))
        for name, stored in new.stored_names.items():
            if OPTIONAL_PART.match(name) and _without_wrappers(name) not in known:
                raise CheckpointError(f"the model has no tensor {stored:.200}")

    def _open(self, update: Update) -> NewTensors:
        if update.folder is None:
            return InMemory(update.tensors, self._translate)
        if not Path(update.folder).is_dir():
            raise CheckpointError(f"{update.folder!r:.200} is not a folder")
        own = self._loaded.source
        source = replace(own.for_another(), hf_overrides=own.hf_overrides)
        new = open_checkpoint(update.folder, source=source)
        _check_same_model(self._config, read_config(new.config), update.folder)
        new.rename(self._translate)
        return new

    def _translate(self, name: str) -> str:
        name = self._config.tensor_name(name)
        for given, loaded in self._spellings:
            name = name.replace(given, loaded)
        module, dot, part = name.rpartition(".")
        return self._modules.get(_without_wrappers(module), module) + dot + part

    @cached_property
    def _names(self) -> list[str]:
        """The tensors that the model has read, or that its files hold."""
        journal = self._journal
        matrices = (f"{module}.{part}" for module in journal.kinds for part in ("weight", "bias"))
        return [*matrices, *journal.arrays, *self._loaded.stored_names]

    @cached_property
    def _modules(self) -> dict[str, str]:
        """The loaded modules, by their names without wrappers."""
        parents = (name.rpartition(".")[0] for name in self._journal.arrays)
        return {_without_wrappers(module): module for module in (*self._journal.kinds, *parents)}

    @cached_property
    def _spellings(self) -> list[tuple[str, str]]:
        """Those of which the loaded model has only the second."""
        names = " ".join(self._names)
        return [(a, b) for a, b in _SPELLINGS.items() if b in names and a not in names]

    def _rebuild(self, new: NewTensors, *, writes: bool) -> None:
        overlay = Overlay(new, self._loaded, self._journal, self._replaced, commits=writes)
        with new.unchanging() if isinstance(new, Checkpoint) else nullcontext():
            for build in self._journal.builds:
                if build.role != "other draft":
                    _Replay(build, writes, self._on_stale).run(overlay.as_checkpoint())


class _Replay:
    """One more run of a build, in which nothing is allocated."""

    def __init__(self, build: Build, writes: bool, on_stale: Callable[[], None]) -> None:
        self._build, self._writes, self._on_stale = build, writes, on_stale
        self._ops, self._done = build.scope.ops, 0

    def run(self, checkpoint: Checkpoint) -> None:
        first = self._build.scope
        adapters = Adapters(first.adapters.slots, first.adapters.max_rank)
        scope = replace(first, checkpoint=checkpoint, caches=[], adapters=adapters)
        hooks = loading_hooks(scope, self._upload, self._pack, self._constant)
        with intercepting([*hooks, (self._ops, "zeros", _no_zeros)]):
            self._build.function(scope)
        if self._done != len(self._build.entries):
            raise CheckpointError(_OTHER_LAYOUT)

    def _next(self, kind: str) -> Entry:
        entries = self._build.entries
        if self._done == len(entries) or entries[self._done].kind != kind:
            raise CheckpointError(_OTHER_LAYOUT)
        self._done += 1
        return entries[self._done - 1]

    def _upload(self, _: object, array: Array) -> Any:
        tensor = self._next("tensor").value
        if tuple(tensor.shape) != array.shape:
            raise CheckpointError(_OTHER_LAYOUT)
        if self._writes:
            self._ops.write(tensor, array)
        return tensor

    def _constant(self, _: object, value: object, assign: object) -> None:
        entry = self._next("constant")
        if self._writes and entry.assign and value != entry.value:
            self._on_stale()
            entry.value = value
            entry.assign(value)

    def _pack(
        self, _: object, matrices: Iterable[Sequence[Weight]], quantization: Quantization | None
    ) -> Any:
        note_progress()
        entry, number, fits = self._next("packed"), 0, True
        self._done -= 1  # until the end, since a stack of experts may start over
        for index, weights in enumerate(matrices):
            row = 0
            for weight in weights:
                fits = fits and number < len(entry.parts) and _fits(weight, entry.parts[number])
                if fits and self._writes and self._write(entry, index, row, weight, quantization):
                    entry.dropped.discard(number)
                row, number = row + weight.shape[0], number + 1
        if not fits or number != len(entry.parts):
            raise CheckpointError(_OTHER_LAYOUT)
        self._done += 1
        return entry.value

    def _write(
        self, entry: Entry, index: int, row: int, weight: Weight, quantization: Quantization | None
    ) -> bool:
        """Write what is given of a weight, and return whether that includes its values."""
        if weight.bias is not None:
            self._ops.overwrite_bias(entry.value, index, row, weight.bias.astype(np.float32))
        if isinstance(weight, Replacement) and not weight.is_given:
            return False
        plain = Dense(weight.values) if isinstance(weight, Dense) else replace(weight, bias=None)
        if self._ops.overwrite(entry.value, index, row, plain, quantization):
            self._on_stale()
        return True


def _check_same_model(ours: ModelConfig, theirs: ModelConfig, folder: str) -> None:
    if type(theirs) is not type(ours):
        raise CheckpointError(f"{folder} holds a model of another family")
    pairs = {key: (getattr(ours, key), getattr(theirs, key)) for key in ours.__struct_fields__}
    differing = [key for key, (own, other) in pairs.items() if own != other]
    # transformers writes out keys that were left to be derived, such as `head_dim`.
    stated = [key for key in differing if None not in pairs[key]]
    if stated or (differing and _arithmetic(ours) != _arithmetic(theirs)):
        key = (stated or differing)[0]
        raise CheckpointError(f"{key} in {folder} differs from the loaded model's")


def _arithmetic(config: ModelConfig) -> object:
    if isinstance(config, DecoderConfig):
        return config.layers, config.norm, config.scales
    return config


def _without_wrappers(module: str) -> str:
    """Drop the levels above a vision tower, which differ between transformers and its files."""
    return module.removeprefix("model.").replace("vision_tower.vision_model", "vision_tower")


def _fits(weight: Weight, loaded: Part) -> bool:
    new = Part.of(weight)
    if isinstance(weight, Replacement) and new.has_bias > loaded.has_bias:
        raise CheckpointError(f"the model has no tensor {weight.module}.bias")
    is_absent = isinstance(weight, Replacement) and not weight.is_given
    has_format = is_absent or new.format == loaded.format
    return new.shape == loaded.shape and has_format and new.has_bias <= loaded.has_bias


def _no_zeros(_: object, shape: tuple[int, ...], dtype: Any) -> Array:
    return np.broadcast_to(np.zeros((), dtype), shape)
