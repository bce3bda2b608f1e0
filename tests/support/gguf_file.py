"""Tiny GGUF files, written and dequantised by the `gguf` package, with transformers as oracle."""

import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.support.quantized import load_oracle
from tests.support.tiny import save, tiny_model

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "granitemoeshared": gguf.MODEL_ARCH.GRANITE_MOE,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
}
QUANTISED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
QUANTISED += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL"]
QUANTISED += ["IQ4_XS", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"]
# The `gguf` package cannot make these, so their blocks are random: where their fp16 factors sit.
_FACTORS = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    **{kind: (0,) for kind in QUANTISED if kind.startswith("IQ")},
}


def make_blocks(values, kind, random):
    """`values` in type `kind`, or random blocks of the same spread."""
    if kind == "NVFP4":
        blocks = random.integers(256, size=(values.size // 64, 36), dtype=np.uint8)
        blocks[:, :4] = random.integers(4, 24, size=(len(blocks), 4))  # e4m3, from 0.008 to 0.12
        return blocks.reshape(*values.shape[:-1], -1)
    if kind not in _FACTORS:
        return gguf.quantize(values, Type[kind])
    count, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(256, size=(values.size // count, size), dtype=np.uint8)
    halves = blocks.view(np.float16)

    def decode(*factors):
        for place, factor in zip(_FACTORS[kind], factors, strict=False):
            if kind == "IQ1_M":  # a nibble of it is at the top of each of the last four words
                bits = np.asarray(factor, np.float16).view(np.uint16)[..., None]
                top = (bits >> np.array([0, 4, 8, 12], np.uint16)) << 12
                halves.view(np.uint16)[:, -4:] = halves.view(np.uint16)[:, -4:] & 0xFFF | top
            else:
                halves[:, place // 2] = factor
        return gguf.dequantize(blocks, Type[kind])

    minimum = decode(1, 0).mean() / -decode(0, 1).mean() if len(_FACTORS[kind]) > 1 else 0
    scale = values.std() / decode(1, minimum).std() * random.uniform(0.7, 1.3, len(blocks))
    decode(scale, scale * minimum)
    return blocks.reshape(*values.shape[:-1], -1)


def gguf_checkpoint(folder, types, model_type="llama", edit=None, **overrides):
    """Write `folder/model.gguf`. Returns `(path, oracle)`.

    `types` is a type's name, or maps patterns of GGUF tensor names to one, the first match
    winning. `edit(writer)` may change the file before it is written.
    """
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    if model_type == "qwen3_moe":
        sizes["moe_intermediate_size"] = 256
    model = tiny_model(model_type, **(sizes | overrides))
    source = save(model, folder / "source")
    tensors = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    path, architecture = folder / "model.gguf", ARCHITECTURES[model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _describe(writer, model.config)

    types = {"": types} if isinstance(types, str) else types
    head_dim, random = model.model.layers[0].self_attn.head_dim, np.random.default_rng(0)
    for name, views in _by_gguf_name(tensors, architecture, model.config).items():
        if re.search(r"attn_[qk]\.", name) and "qwen" not in model_type:
            views = [views[0].view(-1, 2, head_dim // 2, *views[0].shape[1:]).transpose(1, 2)]
            values = views[0].flatten(0, 2).numpy()
        else:
            values = (torch.stack(views) if "_exps" in name else views[0]).numpy()
        kind = next(kind for pattern, kind in types.items() if re.search(pattern, name))
        kind = "F32" if values.ndim == 1 or "gate_inp" in name else kind
        blocks = make_blocks(values.copy(), kind, random)
        writer.add_tensor(name, blocks, raw_dtype=Type[kind])
        rounded = torch.tensor(gguf.dequantize(blocks, Type[kind])).view(len(views), -1)
        for view, part in zip(views, rounded, strict=True):
            view.copy_(part.view(view.shape))
    if edit:
        edit(writer)
    write(writer)
    return path, load_oracle(source, tensors)


def write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _by_gguf_name(tensors, architecture, config):
    """Views of the published tensors that make up each of the file's."""
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    found = {}
    for name, tensor in sorted(tensors.items()):
        if name.endswith("input_linear.weight"):
            ending = "exps" if tensor.ndim == 3 else "shexp"
            for part, half in zip(("gate", "up"), tensor.chunk(2, dim=-2), strict=True):
                found[f"blk.{name.split('.')[2]}.ffn_{part}_{ending}.weight"] = _matrices(half)
        else:
            stack = re.sub(r"experts\.\d+\.", "experts.", name)
            stack = stack.replace("block_sparse_moe.experts", "feed_forward.experts")
            stack = stack.replace("model.layers", "layers") if "feed_forward" in stack else stack
            key = names.get_name(stack, try_suffixes=(".weight", ".bias"))
            found.setdefault(key, []).extend(_matrices(tensor))
    return found


def _matrices(tensor):
    return list(tensor) if tensor.ndim == 3 else [tensor]


def _describe(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    optional = {
        "head_dim": writer.add_key_length,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "shared_intermediate_size": writer.add_expert_shared_feed_forward_length,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }
    for key, add in optional.items():
        if value := getattr(config, key, None):
            add(value)


def split_gguf(whole, path, parts):
    """Write the file `whole` again in `parts`, named after `path`. Returns their paths."""
    reader = gguf.GGUFReader(whole)
    each = -(-len(reader.tensors) // parts)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=each)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    write(writer)
    return sorted(path.parent.glob(f"{path.stem}-0*.gguf"))
