"""Tiny GGUF files of each family, as llama.cpp's `convert_hf_to_gguf.py` writes them.

converted.json records what that converter, from llama-cpp-python 0.3.38, made of each case: the
keys, and for each tensor its source, the change to it, and its shape if that was changed too.
A `#` stands for a layer, and a `*` for every expert.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.support.gguf_file import write
from tests.support.tiny import save, tiny_model

_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
_MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
# Changes to the tiny models, mostly because GGUF has no key for what they set.
CASES = {
    "cohere": {},
    "cohere2": {"layer_types": None, "num_hidden_layers": 4},
    "deepseek_v2": {"rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": {"rope_scaling": _YARN | _MSCALE},
    "deepseek_v32": {},
    "deepseek_v4": {},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16, "layer_types": None, "num_hidden_layers": 6},
    "gemma4_text": {},
    "glm4_moe": {},
    "glm4_moe_lite": {},
    "glm_moe_dsa": {},
    "gpt_oss": {},
    "granite": {},
    "granitemoehybrid": {},
    "granitemoehybrid-dense": {"num_local_experts": 0, "num_experts_per_tok": 0},
    "llama4_text": {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1},
    "mimo_v2_flash": {},
    "minimax_m2": {},
    "ministral3": {
        "rope_parameters": _YARN | _MSCALE | {"rope_theta": 500.0, "llama_4_scaling_beta": 0.5}
    },
    "nemotron_h": {"hybrid_override_pattern": "ME*ME", "moe_latent_size": 32},
    "nemotron_h-dense": {"hybrid_override_pattern": "M-*M-"},
    "olmo2": {},
    "olmo3": {},
    "phi3": {},
    "qwen3_next": {},
    "smollm3": {},
}


def _by_head(values, heads, *widths):
    """Split rows that hold runs of these widths for each head, into one array for each run."""
    return np.split(values.reshape(heads, sum(widths), -1), np.cumsum(widths[:-1]), axis=1)


def _latent(values, config):
    return _by_head(values, config.num_attention_heads, config.qk_nope_head_dim, config.v_head_dim)


def _qkvz(values, config):
    heads, key = config.linear_num_key_heads, config.linear_key_head_dim
    value = config.linear_num_value_heads // heads * config.linear_value_head_dim
    return [np.concatenate(part) for part in _by_head(values, heads, key, key, value, value)]


def _pair_neighbours(values, config):
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return values.reshape(-1, 2, width // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)


CHANGES = {
    "same": lambda values, _: values,
    "plus one": lambda values, _: values + 1,
    "minus exp": lambda values, _: -np.exp(values),
    "squeezed": lambda values, _: values.squeeze(),
    "pairs": _pair_neighbours,
    "first half": lambda values, _: np.split(values, 2, axis=-2)[0],
    "second half": lambda values, _: np.split(values, 2, axis=-2)[1],
    "transposed": lambda values, _: values.mT,
    "transposed, first half": lambda values, _: np.split(values.mT, 2, axis=1)[0],
    "transposed, second half": lambda values, _: np.split(values.mT, 2, axis=1)[1],
    "transposed, even": lambda values, _: values.mT[:, 0::2],
    "transposed, odd": lambda values, _: values.mT[:, 1::2],
    "even": lambda values, _: values[:, 0::2],
    "odd": lambda values, _: values[:, 1::2],
    "keys": lambda values, config: _latent(values, config)[0].mT,
    "values": lambda values, config: _latent(values, config)[1],
    "qkv": lambda values, config: np.concatenate(_qkvz(values, config)[:3]),
    "z": lambda values, config: _qkvz(values, config)[3],
}


def source_model(case):
    return tiny_model(case.partition("-")[0], **CASES[case])


def source_tensors(folder):
    """The saved tensors, with those of a layer's experts stacked."""
    groups = defaultdict(list)
    for name, values in sorted(load_file(folder / "model.safetensors").items()):
        groups[re.sub(r"experts\.\d\.", "experts.*.", name)].append(values)
    return {name: np.stack(parts) if "*" in name else parts[0] for name, parts in groups.items()}


def converted(case, folder, edit=None):
    """Write `folder/model.gguf`, after `edit(tensors)` if given. Returns `(path, oracle)`."""
    record = json.loads(Path(__file__).with_suffix(".json").read_text())[case]
    model = source_model(case)
    sources = source_tensors(save(model, folder))
    tensors = {name: np.array(values, np.float32) for name, values in record["tables"].items()}
    for name, (source, change, *shape) in record["tensors"].items():
        for layer in map(str, range(model.config.num_hidden_layers)):
            if (values := sources.get(source.replace("#", layer))) is not None:
                values = CHANGES[change](values, model.config)
                tensors[name.replace("#", layer)] = values.reshape(shape or values.shape)
    if edit:
        edit(tensors)
    writer = gguf.GGUFWriter(folder / "model.gguf", record["architecture"])
    for key, value in record["keys"].items():
        writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        dtype = np.int32 if values.dtype.kind == "i" else np.float32
        writer.add_tensor(name, np.ascontiguousarray(values, dtype))
    write(writer)
    return folder / "model.gguf", model
