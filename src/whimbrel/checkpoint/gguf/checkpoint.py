"""Finds a module's tensors in a GGUF file, and undoes the converter's changes to them."""

import hashlib
import logging
import math
import re
from collections import Counter
from copy import copy
from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES

from whimbrel.checkpoint.base import Checkpoint, Json
from whimbrel.checkpoint.digests import FINGERPRINT_SAMPLES, replaced_parts, sampled_digest
from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.checkpoint.gguf.config import read_config, read_sampling
from whimbrel.checkpoint.gguf.header import Header, TensorInfo
from whimbrel.checkpoint.gguf.hybrids import Qwen35Layout
from whimbrel.checkpoint.gguf.tensors import FLOATS, read_matrix, scaled, widened_form
from whimbrel.checkpoint.gguf.tokenizer import Vocabulary
from whimbrel.checkpoint.shapes import Placeholder
from whimbrel.checkpoint.sharding import Share
from whimbrel.checkpoint.tokenizer_files import read_tokenizer_config, read_tokenizer_json
from whimbrel.checkpoint.usage import Usage
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Weight, take_rows

logger = logging.getLogger(__name__)

_OUTSIDE_LAYERS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_MLP_PARTS = ("gate", "up", "down")
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in _MLP_PARTS},
    **{f"shared_mlp.{part}_proj": f"ffn_{part}_shexp" for part in _MLP_PARTS},
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in _MLP_PARTS},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    # Tensors that are not a module's weight or bias.
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}
_MTP = {
    "mtp.fc": "nextn.eh_proj",
    "mtp.norm": "nextn.shared_head_norm",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
}
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"\w+\.experts\.(\d+)\.(gate|up|down)_proj")
_PAIRS_NEIGHBOURS = ("llama", "mistral", "mixtral", "granitemoe", "smollm3")  # RoPE, in q and k


class GgufCheckpoint(Checkpoint):
    def __init__(self, header: Header) -> None:
        self._header, self._has_values = header, bool(header.files)
        self._vocabulary, self._usage = Vocabulary(header), Usage()
        self.config = read_config(header)
        self.generation_config = read_sampling(header)
        self.generation_config["eos_token_id"] = self._vocabulary.end_tokens()
        self._names, self._qwen35 = _OUTSIDE_LAYERS | _IN_LAYERS, None
        self._mtp_layer = self.config["num_hidden_layers"]
        if self.config["model_type"].startswith("lfm2"):
            self._names["model.norm"] = "token_embd_norm"
        elif self.config["model_type"].startswith("qwen3_5"):
            self._qwen35 = Qwen35Layout(self.config)
            self._names["post_attention_layernorm"] = "post_attention_norm"
            self._names |= {ours: f"blk.{self._mtp_layer}.{name}" for ours, name in _MTP.items()}
        if "rope_freqs.weight" in header.tensors:  # how GGUF keeps Llama 3's scaling
            divisors = self._floats("rope_freqs.weight", self.config["head_dim"] // 2)
            self.config["rope_scaling"]["divisors"] = divisors.tolist()
        for kind, count in Counter(info.type for info in header.tensors.values()).items():
            if (form := widened_form(kind)) and header.files:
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
        for part in _MLP_PARTS:  # of the modules that GGUF has, only experts are ever skipped
            self._usage.skip(self._locate(f"{module}.{part}_proj")[0])

    def unused_tensors(self) -> list[str]:
        drafts = range(
            self._mtp_layer, self._mtp_layer + self.config.get("mtp_num_hidden_layers", 0)
        )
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
        return f"{self._locate(module)[0]}.weight" in self._header.tensors

    def vector(self, name: str, length: int) -> Array:
        return self.array(name, (length,))

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        module, _, part = name.rpartition(".")
        is_part = part in ("weight", "bias")
        stored = f"{self._locate(module)[0]}.{part}" if is_part else self._locate(name)[0]
        values = self._floats(stored, *shape)
        return self._qwen35.restore_array(stored, values) if self._qwen35 else values

    def matrix(
        self, module: str, rows: int, columns: int, *, bias: bool = False, only: Share | None = None
    ) -> Weight:
        name, expert = self._locate(module)
        count = 1 if expert is None else self.config.get("num_local_experts", 0)
        if expert is None:
            info = self._find(f"{name}.weight", (rows, columns))
        else:
            stack = self._find(f"{name}.weight", (count, rows, columns))
            start = stack.start + expert * stack.size // count
            info = replace(stack, shape=(rows, columns), start=start)
        layout = self._qwen35 if self._qwen35 and self._qwen35.reorders(name) else None
        own = only.rows if only and not layout else slice(0, rows)  # a row's blocks are read whole
        start = info.start + own.start * info.size // rows
        info = replace(info, shape=(own.stop - own.start, columns), start=start)
        if not self._has_values:
            return _placeholder(info)
        weight = self._read(info)
        if f"{name}.scale" in self._header.tensors:
            if not np.isfinite(factor := self._floats(f"{name}.scale", count)[expert or 0]):
                raise CheckpointError(f"tensor {name}.scale holds a scale that is not finite")
            weight = scaled(weight, factor)
        if bias or f"{name}.bias" in self._header.tensors:
            weight = replace(weight, bias=self._floats(f"{name}.bias", rows)[own])
        if name.endswith(("attn_q", "attn_k")) and self.config["model_type"] in _PAIRS_NEIGHBOURS:
            pairs = np.arange(info.shape[0]).reshape(-1, self.config["head_dim"] // 2, 2)
            weight = take_rows(weight, pairs.transpose(0, 2, 1).ravel())
        return layout.restore_matrix(name, weight) if layout else weight

    def _locate(self, module: str) -> tuple[str, int | None]:
        """Return the GGUF name of `module`, and the expert's index if that names a stack."""
        module = module.replace("mtp.layers.0", f"model.layers.{self._mtp_layer}")
        if not (in_layer := _LAYER.fullmatch(module)):
            return self._names.get(module, module), None
        layer, rest = in_layer.groups()
        if not (in_expert := _EXPERT.fullmatch(rest)):
            return f"blk.{layer}.{self._names.get(rest, rest)}", None
        expert, part = in_expert.groups()
        apart = f"blk.{layer}.ffn_{part}.{expert}"  # as the first Mixtral files had them
        if f"{apart}.weight" in self._header.tensors:
            return apart, None
        return f"blk.{layer}.ffn_{part}_exps", int(expert)

    def _find(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        if (info := self._header.tensors.get(name)) is None:
            raise CheckpointError(f"tensor {name} is missing from {self._header.path}")
        if [n for n in info.shape if n != 1] != [n for n in shape if n != 1]:  # GGUF may drop ones
            raise CheckpointError(
                f"tensor {name} has shape {list(info.shape)}, but the metadata needs {list(shape)}"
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
