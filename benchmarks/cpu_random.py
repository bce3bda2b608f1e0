"""GGUF files of Qwen3.5's shapes with random weights, which every 4-bit engine can hold exactly.

Matrices are cut from one repeating run of values, so only that run has to be quantised.
"""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import gguf
import numpy as np

HIDDEN, HEAD_DIM, KV_HEADS = 2048, 256, 2
STATE, KEY_HEADS, TAPS = 128, 16, 4  # of DeltaNet
ATTENTION_INTERVAL = 4

_BLOCK = 256  # values; every format's block divides it
_PERIOD = 16_411  # blocks: a prime, so that rows of any width differ
# Any 32 values are these in some order, so that Q4_0 and our plain int4 both find their grid.
_GRID = np.array([-8, 7, *range(-7, 8), *range(-7, 8)], np.float32) / 256


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    vocab: int
    heads: int
    value_heads: int  # of DeltaNet
    inner: int  # of the MLP, or of each expert
    experts: int = 0  # without any, the head is the embedding too
    experts_used: int = 0


SHAPES = {
    "Qwen3.5-2B": Shape(layers=24, vocab=248_320, heads=8, value_heads=16, inner=6144),
    # A tenth of the layers and of the vocabulary, so that each part keeps its share of a step.
    "Qwen3.5-35B-A3B-tenth": Shape(
        layers=4, vocab=24_832, heads=16, value_heads=32, inner=512, experts=256, experts_used=8
    ),
}


def write_random(shape: Shape, kind: str, path: Path) -> None:
    """Write the matrices as `kind`. Each file of one shape has the same weights, up to rounding."""
    random, stored = np.random.default_rng(0), gguf.GGMLQuantizationType[kind.upper()]
    values = random.permuted(np.tile(_GRID, (_PERIOD * _BLOCK // len(_GRID), 1)), axis=1)
    run = _quantize(values.reshape(_PERIOD, _BLOCK), stored)
    writer = gguf.GGUFWriter(path, "qwen35moe" if shape.experts else "qwen35")
    _describe(writer, shape)
    tensors = dict(_tensors(shape))
    run = np.resize(run, (_PERIOD + max(map(prod, tensors.values())) // _BLOCK, run.shape[1]))
    for name, sizes in tensors.items():
        if len(sizes) == 1 or "conv1d" in name or "gate_inp" in name:
            writer.add_tensor(name, _floats(name, sizes, random))
        else:
            blocks = run[random.integers(_PERIOD) :][: prod(sizes) // _BLOCK]
            writer.add_tensor(name, blocks.reshape(*sizes[:-1], -1), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantize(values: np.ndarray, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    """The bytes of each row of float32 `values`, from llama.cpp's own quantiser."""
    from llama_cpp._ggml import libggml

    out = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    sizes = map(ctypes.c_int64, (0, *values.shape))
    libggml.ggml_quantize_chunk(int(kind), values.ctypes, out.ctypes, *sizes, None)
    return out


def _floats(name: str, sizes: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if "norm" in name:
        return np.ones(sizes, np.float32)
    if name.endswith("ssm_a"):
        return -np.geomspace(0.01, 4, *sizes, dtype=np.float32)
    return random.standard_normal(sizes, np.float32) / np.float32(sizes[-1] ** 0.5)


def _describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocab)
    writer.add_block_count(shape.layers)
    writer.add_context_length(32_768)
    writer.add_embedding_length(HIDDEN)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_count(HEAD_DIM // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(ATTENTION_INTERVAL)
    writer.add_ssm_conv_kernel(TAPS)
    writer.add_ssm_state_size(STATE)
    writer.add_ssm_group_count(KEY_HEADS)
    writer.add_ssm_time_step_rank(shape.value_heads)
    writer.add_ssm_inner_size(shape.value_heads * STATE)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.inner)
        writer.add_expert_shared_feed_forward_length(shape.inner)
    else:
        writer.add_feed_forward_length(shape.inner)


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "token_embd.weight", (shape.vocab, HIDDEN)
    yield "output_norm.weight", (HIDDEN,)
    if shape.experts:
        yield "output.weight", (shape.vocab, HIDDEN)
    norms = dict.fromkeys(("attn_norm.weight", "post_attention_norm.weight"), (HIDDEN,))
    for layer in range(shape.layers):
        mixer = _delta_net if (layer + 1) % ATTENTION_INTERVAL else _attention
        for name, sizes in (norms | mixer(shape) | _mlp(shape)).items():
            yield f"blk.{layer}.{name}", sizes


def _attention(shape: Shape) -> dict[str, tuple[int, ...]]:
    return {
        "attn_q.weight": (2 * shape.heads * HEAD_DIM, HIDDEN),  # with the output's gate
        "attn_k.weight": (KV_HEADS * HEAD_DIM, HIDDEN),
        "attn_v.weight": (KV_HEADS * HEAD_DIM, HIDDEN),
        "attn_q_norm.weight": (HEAD_DIM,),
        "attn_k_norm.weight": (HEAD_DIM,),
        "attn_output.weight": (HIDDEN, shape.heads * HEAD_DIM),
    }


def _delta_net(shape: Shape) -> dict[str, tuple[int, ...]]:
    heads = shape.value_heads
    channels = (2 * KEY_HEADS + heads) * STATE
    return {
        "attn_qkv.weight": (channels, HIDDEN),
        "attn_gate.weight": (heads * STATE, HIDDEN),
        "ssm_alpha.weight": (heads, HIDDEN),
        "ssm_beta.weight": (heads, HIDDEN),
        "ssm_conv1d.weight": (channels, TAPS),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (STATE,),
        "ssm_out.weight": (HIDDEN, heads * STATE),
    }


def _mlp(shape: Shape) -> dict[str, tuple[int, ...]]:
    up = shape.inner, HIDDEN
    parts = {"gate": up, "up": up, "down": up[::-1]}
    if not shape.experts:
        return {f"ffn_{part}.weight": sizes for part, sizes in parts.items()}
    return {
        "ffn_gate_inp.weight": (shape.experts, HIDDEN),
        "ffn_gate_inp_shexp.weight": (HIDDEN,),
        **{f"ffn_{part}_exps.weight": (shape.experts, *sizes) for part, sizes in parts.items()},
        **{f"ffn_{part}_shexp.weight": sizes for part, sizes in parts.items()},
    }
