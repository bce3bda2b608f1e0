"""Finds a module's tensors in a GGUF file, and undoes the converter's changes to them."""

import hashlib
import logging
import math
from collections import Counter
from copy import copy
from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from whimbrel.checkpoint.base import Checkpoint, Json
from whimbrel.checkpoint.digests import FINGERPRINT_SAMPLES, replaced_parts, sampled_digest
from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.checkpoint.gguf.config import find_architecture, read_config, read_sampling
from whimbrel.checkpoint.gguf.header import Header, TensorInfo
from whimbrel.checkpoint.gguf.hybrids import Qwen35Layout
from whimbrel.checkpoint.gguf.keys import Keys
from whimbrel.checkpoint.gguf.names import MLP_PARTS, Names, Place
from whimbrel.checkpoint.gguf.tensors import FLOATS, read_matrix, scaled, widened_form
from whimbrel.checkpoint.gguf.tokenizer import Vocabulary
from whimbrel.checkpoint.shapes import Placeholder
from whimbrel.checkpoint.sharding import Share
from whimbrel.checkpoint.tokenizer_files import read_tokenizer_config, read_tokenizer_json
from whimbrel.checkpoint.usage import Usage
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Dense, Weight, take_rows

logger = logging.getLogger(__name__)

# Tensors with a divisor for each of RoPE's frequencies, and their keys in its settings.
_ROPE_TABLES = {
    "rope_freqs.weight": "divisors",  # Llama 3's scaling, and Gemma 4's pairs that stand still
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}


class GgufCheckpoint(Checkpoint):
    def __init__(self, header: Header) -> None:
        self._header, self._has_values = header, bool(header.files)
        self._vocabulary, self._usage = Vocabulary(header), Usage()
        self.config = read_config(header)
        self.generation_config = read_sampling(header)
        self.generation_config["eos_token_id"] = self._vocabulary.end_tokens()
        self._architecture, self._keys = find_architecture(header), Keys(header)
        self._names = Names(self.config, header.tensors)
        is_tiled = self._keys.architecture.startswith("qwen35")
        self._qwen35 = Qwen35Layout(self.config) if is_tiled else None
        self._read_rope_tables()
        for kind, count in Counter(info.type for info in header.tensors.values()).items():
            if (form := widened_form(kind)) and header.files and kind.name != "I32":
                logger.warning("%d %s tensors are widened to %s", count, kind.name, form)

    @property
    def nbytes(self) -> float:
        return sum(info.size for info in self._header.tensors.values())

    @property
    def shard_alignment(self) -> int:
        kinds = {info.type for info in self._header.tensors.values()}
        return max(super().shard_alignment, *(GGML_QUANT_SIZES[kind][0] for kind in kinds))

    @property
    def weight_files(self) -> list[CheckpointFile]:
        return self._header.files

    def fingerprint(self) -> bytes:
        digest = hashlib.blake2b(sampled_digest(self.weight_files, FINGERPRINT_SAMPLES))
        digest.update(self._header.files[0].read(0, self._header.length))
        digest.update(replaced_parts(self))
        return digest.digest()

    def for_sizing(self) -> Checkpoint:
        shapes = copy(self)
        shapes._has_values = False
        return shapes

    def check_unchanged(self) -> None:
        for file in self._header.files:
            file.check_unchanged()

    def skip(self, module: str) -> None:
        for name in module, *(f"{module}.{part}_proj" for part in MLP_PARTS):  # as of an expert
            self._usage.skip(self._names.module(name).name)

    def unused_tensors(self) -> list[str]:
        first = len(self._keys.layers)
        drafts = range(first, first + self._keys.mtp_layers)
        harmless = tuple(f"blk.{index}." for index in drafts)
        return self._usage.unused(
            name for name in self._header.tensors if not name.startswith(harmless)
        )

    def tokenizer_json(self) -> str | None:
        folder = self.tokenizer_folder
        return read_tokenizer_json(folder) if folder else self._vocabulary.describe()

    def tokenizer_config(self) -> Json:
        folder = self.tokenizer_folder
        return read_tokenizer_config(folder) if folder else self._vocabulary.config()

    def has(self, module: str) -> bool:
        return f"{self._names.module(module).name}.weight" in self._header.tensors

    def vector(self, name: str, length: int) -> Array:
        return self.array(name, (length,))

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        values = self._floats(stored := self._names.tensor(name), *shape)
        if stored.endswith("ssm_a"):  # which holds −exp(A_log)
            if not (values <= 0).all():
                raise CheckpointError(f"tensor {stored} must hold no value above zero")
            with np.errstate(divide="ignore"):
                values = np.log(-values)
        elif self._architecture.shifts_norms and stored.endswith("norm.weight"):
            values = values if stored.endswith("ssm_norm.weight") else values - 1
        return self._qwen35.restore_array(stored, values) if self._qwen35 else values

    def ids(self, name: str, shape: tuple[int, ...]) -> Array:
        info = self._find(self._names.tensor(name), shape)
        if info.type != GGMLQuantizationType.I32:
            raise CheckpointError(f"tensor {info.name} is {info.type.name}, where I32 is needed")
        if not self._header.files:
            return np.zeros(shape, np.int64)
        file = self._header.files[info.part]
        return file.map(info.start, np.dtype(np.int32), shape).astype(np.int64)

    def matrix(
        self, module: str, rows: int, columns: int, *, bias: bool = False, only: Share | None = None
    ) -> Weight:
        place = self._names.module(module)
        layer, _, part = place.name.rpartition(".")
        if part == "attn_kv_b" and f"{layer}.attn_k_b.weight" in self._header.tensors:
            return self._join_up_projection(layer, rows, columns)
        if part in ("ssm_beta", "ssm_alpha") and f"{layer}.ssm_ba.weight" in self._header.tensors:
            # Qwen3-Next stores the rows of b, and then those of a, for each key head.
            both = self._stored(Place(f"{layer}.ssm_ba"), 2 * rows, columns, slice(0, 2 * rows))
            order = np.arange(2 * rows).reshape(self.config["linear_num_key_heads"], 2, -1)
            return take_rows(both, order[:, int(part == "ssm_alpha")].ravel())
        layout = self._qwen35 if self._qwen35 and self._qwen35.reorders(place.name) else None
        own = only.rows if only and not layout else slice(0, rows)  # a row's blocks are read whole
        weight = self._stored(place, rows, columns, own, bias=bias)
        if not self._has_values:
            return weight
        if part in ("attn_q", "attn_k") and self._architecture.pairs_neighbours:
            pairs = np.arange(weight.shape[0]).reshape(-1, self.config["head_dim"] // 2, 2)
            weight = take_rows(weight, pairs.transpose(0, 2, 1).ravel())
        return layout.restore_matrix(place.name, weight) if layout else weight

    def _stored(
        self, place: Place, rows: int, columns: int, own: slice, *, bias: bool = False
    ) -> Weight:
        """Read the rows `own` of a matrix in their stored order, with its scale and its bias."""
        name, expert, tensors = place.name, place.expert or 0, self._header.tensors
        count = 1 if place.expert is None else self.config.get("num_local_experts", 0)
        each = rows if place.half is None else 2 * rows
        stack = self._find(f"{name}.weight", (count, each, columns))
        first = expert * each + (place.half or 0) * rows + own.start
        start = stack.start + first * stack.size // (count * each)
        info = replace(stack, shape=(own.stop - own.start, columns), start=start)
        if not self._has_values:
            return _placeholder(info)
        weight = self._read(info)
        # Gemma 4 applies these two itself, the first to the router's input.
        is_own = self._keys.architecture == "gemma4" and name.endswith(("gate_inp", "down_exps"))
        if f"{name}.scale" in tensors and not is_own:
            if not np.isfinite(factor := self._floats(f"{name}.scale", count)[expert]):
                raise CheckpointError(f"tensor {name}.scale holds a scale that is not finite")
            weight = scaled(weight, factor)
        if bias or f"{name}.bias" in tensors:
            biases = self._floats(f"{name}.bias", count, each).ravel()
            weight = replace(weight, bias=biases[first : first + info.shape[0]])
        return weight

    def _join_up_projection(self, layer: str, rows: int, rank: int) -> Dense:
        """Rebuild `kv_b_proj` from its stack for keys, which is transposed, and that for values."""
        if not self._has_values:
            return Placeholder(np.broadcast_to(np.float16(0), (rows, rank)))
        heads = self.config["num_attention_heads"]
        keys = self._floats(
            f"{layer}.attn_k_b.weight", heads, rank, self.config["qk_nope_head_dim"]
        )
        values = self._floats(f"{layer}.attn_v_b.weight", heads, self.config["v_head_dim"], rank)
        self._usage.skip(f"{layer}.attn_kv_b")  # some files keep the original too
        return Dense(np.concatenate([keys.mT, values], axis=1).reshape(-1, rank))

    def _read_rope_tables(self) -> None:
        rope = self.config["rope_scaling"] or self.config["rope_parameters"]["full_attention"]
        rotated = int(self.config["head_dim"] * self.config.get("partial_rotary_factor", 1))
        for name, key in _ROPE_TABLES.items():
            if name in self._header.tensors:
                rope[key] = self._floats(name, rotated // 2).tolist()

    def _find(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        if (info := self._header.tensors.get(name)) is None:
            raise CheckpointError(f"tensor {name} is missing from {self._header.path}")
        stored, needed = ([n for n in each if n != 1] for each in (info.shape, shape))
        # GGUF may drop axes of one, and it stores the norm of a Mamba layer by group.
        if stored != needed and not (
            name.endswith("ssm_norm.weight") and [math.prod(stored)] == needed
        ):
            raise CheckpointError(
                f"tensor {name} has shape {list(info.shape)}, but the metadata needs {needed}"
            )
        self._usage.note(name)
        return replace(info, shape=shape)

    def _floats(self, name: str, *shape: int) -> Array:
        row = replace(self._find(name, shape), shape=(1, math.prod(shape)))
        if not self._header.files:
            return np.full(shape, -1.0 if name.endswith("ssm_a") else 1.0, np.float32)
        return self._read(row).dequantize().reshape(shape)

    def _read(self, info: TensorInfo) -> Weight:
        return read_matrix(self._header.files[info.part], info)


def _placeholder(info: TensorInfo) -> Placeholder:
    zeros = np.broadcast_to(np.zeros((), FLOATS.get(info.type, np.float32)), info.shape)
    values, size = GGML_QUANT_SIZES[info.type]
    return Placeholder(zeros, bits=None if info.type in FLOATS else 8 * size / values)
