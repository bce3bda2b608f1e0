"""Reads a LoRA adapter in PEFT's format."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.checkpoint.json_file import read_json
from whimbrel.checkpoint.tensor_files import ADAPTER_CONFIG, ADAPTER_FILES, TensorFiles
from whimbrel.checkpoint.usage import Usage
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array

# Keys that change the arithmetic if they are set.
_UNSUPPORTED = (
    *("use_dora", "lora_bias", "trainable_token_indices", "target_parameters", "layer_replication"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_FACTOR = re.compile(r"(.+)\.lora_((?:embedding_)?[AB])(?:\.default)?(?:\.weight)?")
_CHUNK_BYTES = 1 << 24


class _Config(msgspec.Struct):
    r: Annotated[int, msgspec.Meta(gt=0)] = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Annotated[int, msgspec.Meta(gt=0)]] = {}
    alpha_pattern: dict[str, float] = {}
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False


class Factors(NamedTuple):
    """What an adapter adds to a matrix `[rows, columns]`: `upᵀ · down`, in float32."""

    down: Array  # [rank, columns]
    up: Array  # [rank, rows], with the adapter's scale


class PeftAdapter:
    """An adapter's folder. Opening it reads no weights, and refuses what is not plain LoRA.

    `pairs` has the modules that get factors, and `whole` the tensors that are stored in full. Both
    map the model's name for a thing to the adapter's.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / ADAPTER_CONFIG).exists():
            raise CheckpointError(f"{folder} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
        config_file = CheckpointFile(folder / ADAPTER_CONFIG)
        self.config = self._checked(read_json(folder / ADAPTER_CONFIG))
        paths = [folder / name for name in ADAPTER_FILES if (folder / name).exists()]
        if not paths:
            raise self.error(f"it has no {ADAPTER_FILES[0]}")
        self._tensors = TensorFiles(folder, Usage(), paths[:1])
        self.files = [config_file, *self._tensors.files.values()]

        self._factors: dict[str, dict[str, str]] = {}  # by module, and then by `A` or the like
        self.whole: dict[str, str] = {}
        for stored in self._tensors.names():
            name = stored.removeprefix("base_model.model.")
            if factor := _FACTOR.fullmatch(name):
                self._factors.setdefault(factor[1], {})[factor[2]] = stored
            else:
                self.whole[name.replace(".base_layer.", ".")] = stored
        if not self._factors:
            raise self.error("it has no lora_A or lora_B tensor")
        self.pairs = {module: module for module in self._factors}
        self.max_rank = max(map(self._rank, self._factors))

    def rename(self, translate: Callable[[str], str]) -> None:
        """Map each stored tensor name to the name that the model asks for."""
        self.whole = {translate(name): stored for name, stored in self.whole.items()}
        self.pairs = {
            translate(f"{module}.weight").removesuffix(".weight"): own
            for module, own in self.pairs.items()
        }

    def factors(self, module: str, shape: tuple[int, int] | None = None) -> Factors:
        """Read the factors of one of `pairs`. The `shape` of its matrix is checked if given."""
        own = self.pairs[module]
        names, rank = self._factors[own], self._rank(own)
        a, b = (self.read(names[letter]) for letter in sorted(names))
        alpha = self._overridden(own, self.config.alpha_pattern, self.config.lora_alpha)
        b *= alpha / (rank**0.5 if self.config.use_rslora else rank)
        down, up = (a, b.T) if "A" in names else (b.T, a)  # an embedding's rows are its inputs
        if shape and (found := (up.shape[1], down.shape[1])) != shape:
            sizes = f"{list(found)}, but the model's is {list(shape)}"
            raise self.error(f"its {own:.200} is {sizes}: it was trained on another model")
        return Factors(down, up)

    def read(self, stored: str) -> Array:
        """Read a tensor, by its name in the adapter's file, as float32."""
        values = self._tensors.read(stored).astype(np.float32)
        if not np.isfinite(values).all():
            raise self.error(f"tensor {stored:.200} holds a value that is not finite")
        return values

    def digest(self) -> bytes:
        """Hash every byte of the adapter."""
        digest = hashlib.sha256()
        for file in self.files:
            for start in range(0, file.size, _CHUNK_BYTES):
                digest.update(file.read(start, _CHUNK_BYTES))
        return digest.digest()

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"cannot apply the adapter {self.folder}: {problem}")

    def _checked(self, config: Json) -> _Config:
        given = {key: value for key, value in config.items() if value is not None}
        refused = [key for key in _UNSUPPORTED if given.get(key)]
        refused += [
            key for key, usual in (("peft_type", "LORA"), ("bias", "none"))
            if given.get(key, usual) != usual
        ]  # fmt: skip
        if str(given.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
            refused.append("init_lora_weights")
        for key in refused:
            raise self.error(f"{key} is {given[key]!r:.60}, which is not supported")
        try:
            return msgspec.convert(given, _Config)
        except msgspec.ValidationError as error:
            raise self.error(f"{ADAPTER_CONFIG}: {error}") from error

    def _rank(self, module: str) -> int:
        """A module's rank by the config, once its tensors are known to agree."""
        names = self._factors[module]
        if sorted(names) not in (["A", "B"], ["embedding_A", "embedding_B"]):
            raise self.error(f"{module:.200} needs both a lora_A and a lora_B")
        rank = int(self._overridden(module, self.config.rank_pattern, self.config.r))
        a, b = (self._tensors.shape(names[letter]) for letter in sorted(names))
        if not (len(a) == len(b) == 2 and a[0] == b[1] == rank):
            shapes = f"{list(a)} and {list(b)}"
            raise self.error(f"{module:.200} has factors {shapes}, not matrices of rank {rank}")
        return rank

    def _overridden(
        self, module: str, patterns: dict[str, int] | dict[str, float], usual: float
    ) -> float:
        """The value of the first pattern that matches the end of `module`, from a dot on."""
        for pattern, value in patterns.items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
            except re.error as error:
                raise self.error(f"{pattern!r:.80} is not a regular expression") from error
        return usual
