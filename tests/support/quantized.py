"""Tiny checkpoints in every quantised folder format, each with its dequantised model as oracle.

The packers here are the layouts spelled out slowly, and share no code with the converters.
tests/checkpoint/formats/test_makers.py holds them to the makers' own packages.
"""

import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny import edit_config, save, tiny_model

LINEARS = r"(_proj|\.w[123]|put_linear)$"
WITH_HEAD_AND_ROUTER = LINEARS + r"|lm_head|\.gate$|router\.layer"
WIDE = {"hidden_size": 128, "intermediate_size": 256}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Scheme(NamedTuple):
    settings: dict  # quantization_config
    convert: Callable  # float32 [N, K] → (the stored tensors by part, the dequantised matrix)


def quantized_checkpoint(folder, scheme, model_type="llama", modules=LINEARS, **overrides):
    """Write a checkpoint whose `modules` (a pattern) use `scheme`. Returns `(folder, oracle)`.

    `modules` may also map patterns to schemes, the first match winning and `None` meaning float.
    """
    sizes = WIDE | {"vocab_size": 208}
    if model_type == "qwen3_moe":
        sizes["moe_intermediate_size"] = 128
    save(tiny_model(model_type, **(sizes | overrides)), folder)
    choices = {modules: scheme} if isinstance(modules, str) else modules
    path = folder / "model.safetensors"
    floats = {name: tensor.clone() for name, tensor in load_file(path).items()}
    stored = dict(floats)
    for name, weight in floats.items():
        module = name.removesuffix(".weight")
        chosen = next((s for pattern, s in choices.items() if re.search(pattern, module)), None)
        if chosen is None or weight.ndim == 1:
            continue
        del stored[name]
        # Siblings, such as one expert's gate and up, then get the same order of inputs.
        torch.manual_seed(zlib.crc32(module.rpartition(".")[0].encode()))
        parts, floats[name] = _convert(chosen, weight)
        stored |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    oracle = load_oracle(folder, floats)
    save_file(stored, path, {"format": "pt"})
    edit_config(folder, quantization_config=scheme.settings)
    return folder, oracle


def quantized_hybrid(folder, scheme, model_type):
    """Write a hybrid as its makers do, with DeltaNet's tiny projections left in floats."""
    modules = LINEARS + r"|in_proj_(qkv|z|qkvz)$"
    sizes = {"mamba_num_heads": 16, "moe_latent_size": 64} if model_type == "nemotron_h" else {}
    return quantized_checkpoint(folder, scheme, model_type, modules, **sizes)


def load_oracle(folder, tensors):
    """The folder's model with these float tensors, which go by their published names."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


def edit_tensors(folder, changes):
    """Map each named tensor through its function, or delete it for `None`."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, change in changes.items():
        old = tensors.pop(name, None)
        if change is not None:
            tensors[name] = change(old).contiguous()
    save_file(tensors, path, {"format": "pt"})


def _convert(scheme, weight):
    if weight.ndim == 2:
        return scheme.convert(weight)
    parts, floats = zip(*map(scheme.convert, weight), strict=True)
    return {part: torch.stack([p[part] for p in parts]) for part in parts[0]}, torch.stack(floats)


# Integers


class Rounded(NamedTuple):
    codes: torch.Tensor  # [N, K]
    zeros: torch.Tensor  # [N, G]
    scales: torch.Tensor  # [N, G], float16
    groups: torch.Tensor  # [K]

    def dequantize(self):
        return (self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups].float()


def round_to_integers(weight, bits, group_size, *, symmetric=False, shuffled=False):
    rows, columns = weight.shape
    size, top = columns if group_size == -1 else group_size, 2**bits - 1
    groups = torch.arange(columns) // size
    if shuffled:
        groups = groups[torch.randperm(columns)]
    grouped = weight[:, groups.argsort()].view(rows, -1, size)
    low, high = grouped.amin(-1).clamp(max=0), grouped.amax(-1).clamp(min=0)
    if symmetric:
        scales = (grouped.abs().amax(-1) / (top // 2)).half()
        zeros = torch.full(scales.shape, 2 ** (bits - 1))
    else:
        scales = ((high - low) / top).half()
        zeros = (-low / scales).round().clamp(0, top).long()
    codes = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, top)
    return Rounded(codes, zeros, scales, groups)


def pack_words(values, bits, places=None):
    """Pack words along the last axis. Value j of each goes to field `places[j]`."""
    count = 32 // bits
    values = torch.nn.functional.pad(values, (0, -values.shape[-1] % count))
    shifts = torch.tensor(places or range(count)) * bits
    return (values.reshape(len(values), -1, count) << shifts).sum(-1).to(torch.int32)


def awq(group_size=64, symmetric=False):
    def convert(weight):
        rounded = round_to_integers(weight, 4, group_size, symmetric=symmetric)
        places = [0, 4, 1, 5, 2, 6, 3, 7]
        return {
            "qweight": pack_words(rounded.codes.T, 4, places),
            "qzeros": pack_words(rounded.zeros.T, 4, places),
            "scales": rounded.scales.T,
        }, rounded.dequantize()

    settings = {"bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    return Scheme({"quant_method": "awq", "modules_to_not_convert": None} | settings, convert)


def gptq(bits=4, group_size=64, sym=False, desc_act=False, checkpoint_format="gptq"):
    def convert(weight):
        rounded = round_to_integers(weight, bits, group_size, symmetric=sym, shuffled=desc_act)
        return {
            "qweight": pack_words(rounded.codes, bits).T,
            "qzeros": pack_words(rounded.zeros.T - int(checkpoint_format == "gptq"), bits),
            "scales": rounded.scales.T,
            "g_idx": rounded.groups.int(),
        }, rounded.dequantize()

    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return Scheme(
        settings | {"quant_method": "gptq", "checkpoint_format": checkpoint_format}, convert
    )


def compressed_settings(format, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def compressed(bits=4, group_size=64, symmetric=True, actorder=None, packed=True):
    def convert(weight):
        shuffled = actorder == "group"
        rounded = round_to_integers(
            weight, bits, group_size, symmetric=symmetric, shuffled=shuffled
        )
        parts = {"weight_scale": rounded.scales}
        if packed:
            parts["weight_packed"] = pack_words(rounded.codes, bits)
            parts["weight_shape"] = torch.tensor(weight.shape)
            zeros = pack_words(rounded.zeros.T, bits).T
        else:
            parts["weight"] = (rounded.codes - 128).to(torch.int8)
            zeros = (rounded.zeros - 128).to(torch.int8)
        if not symmetric:
            parts["weight_zero_point"] = zeros
        if shuffled:
            parts["weight_g_idx"] = rounded.groups.int()
        return parts, rounded.dequantize()

    settings = compressed_settings(
        "pack-quantized" if packed else "int-quantized",
        type="int",
        num_bits=bits,
        strategy="channel" if group_size == -1 else "group",
        group_size=None if group_size == -1 else group_size,
        symmetric=symmetric,
        actorder=actorder,
    )
    return Scheme(settings, convert)


# Small floats


def fp8(strategy="block", method="fp8", powers_of_two=False):
    """Describe an FP8 scheme, by block, channel or tensor, for `fp8` or `compressed-tensors`."""

    def convert(weight):
        rows, columns = weight.shape
        tile = {"block": (128, 128), "channel": (1, columns), "tensor": (rows, columns)}[strategy]
        largest = torch.nn.functional.max_pool2d(weight.abs()[None], tile, ceil_mode=True)[0]
        scales = largest / 448 * (1 + 3 * torch.rand(largest.shape))  # so that tiles differ
        scales = scales.log2().ceil().exp2() if powers_of_two else scales
        spread = scales[torch.arange(rows) // tile[0]][:, torch.arange(columns) // tile[1]]
        values = (weight / spread).to(torch.float8_e4m3fn)
        parts = {"weight": values}
        if powers_of_two:
            parts["scale"] = (scales.log2() + 127).to(torch.uint8)
        elif strategy == "tensor":
            parts |= {"weight_scale": scales.reshape(()), "input_scale": torch.tensor(0.1)}
        else:
            inverse = strategy == "block" and method == "fp8"
            parts["weight_scale_inv" if inverse else "weight_scale"] = scales
        return parts, values.float() * spread

    block = [128, 128] if strategy == "block" else None
    if method == "fp8":
        activations = "static" if strategy == "tensor" else "dynamic"
        settings = {"activation_scheme": activations, "weight_block_size": block}
        return Scheme({"quant_method": "fp8"} | settings, convert)
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "block_structure": block}
    return Scheme(compressed_settings("float-quantized", **weights), convert)


def mxfp4(method="compressed-tensors"):
    """Describe an MXFP4 scheme. With `method` fp8, it is that of `expert_dtype: fp4`."""

    def convert(weight):
        groups = weight.view(len(weight), -1, 32)
        exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
        codes = ((groups / exponents.exp2())[..., None] - FP4).abs().argmin(-1)
        packed = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8).flatten(1)
        scales = (exponents[..., 0] + 127).to(torch.uint8)
        names = ("weight", "scale") if method == "fp8" else ("weight_packed", "weight_scale")
        floats = (FP4[codes] * exponents.exp2()).flatten(1)
        return dict(zip(names, (packed, scales), strict=True)), floats

    if method == "fp8":
        return Scheme(fp8().settings, convert)
    weights = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
    return Scheme(compressed_settings("mxfp4-pack-quantized", **weights), convert)


def nvfp4(method="modelopt"):
    def convert(weight):
        groups = weight.reshape(len(weight), -1, 16)
        scale = weight.abs().max() / (6 * 448) * (1 + torch.rand(()))  # so that siblings differ
        scales = (groups.abs().amax(-1, keepdim=True) / 6 / scale).to(torch.float8_e4m3fn)
        codes = ((groups / (scales.float() * scale))[..., None] - FP4).abs().argmin(-1)
        packed = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8).flatten(1)
        if method == "modelopt":
            parts = {"weight": packed, "weight_scale_2": scale, "input_scale": torch.tensor(0.1)}
        else:
            parts = {"weight_packed": packed, "weight_global_scale": 1 / scale[None]}
        floats = (FP4[codes] * (scales.float() * scale)).flatten(1)
        return parts | {"weight_scale": scales[..., 0]}, floats

    if method == "modelopt":
        return Scheme({"quant_method": method, "quant_algo": "NVFP4"}, convert)
    weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    return Scheme(compressed_settings("nvfp4-pack-quantized", **weights), convert)


def auto_round(bits, group_size=32):
    """AutoRound's default layout: GPTQ's, with fields that run on from word to word."""

    def pack(values):
        stream = (values[..., None] >> torch.arange(bits) & 1).flatten(1)
        return pack_words(stream, 1)

    def convert(weight):
        rounded = round_to_integers(weight, bits, group_size, symmetric=True)
        parts = {"qweight": pack(rounded.codes).T, "qzeros": pack(rounded.zeros.T - 1)}
        return parts | {"scales": rounded.scales.T}, rounded.dequantize()

    settings = {"bits": bits, "group_size": group_size, "packing_format": "auto_round:auto_gptq"}
    return Scheme({"quant_method": "auto-round"} | settings, convert)


def mxfp4_blocks_checkpoint(folder):
    """Qwen3-MoE with stacked `…_blocks`, whose rows alternate between gate and up."""
    model = tiny_model("qwen3_moe")
    stored = model.state_dict()
    for name in [name for name in stored if ".experts." in name]:
        weight = stored.pop(name)
        parts, floats = _convert(mxfp4(), weight)
        weight.copy_(floats)
        blocks, scales = parts["weight_packed"].unflatten(2, (-1, 16)), parts["weight_scale"]
        if name.endswith("gate_up_proj"):
            blocks, scales = (torch.stack(t.chunk(2, 1), 2).flatten(1, 2) for t in (blocks, scales))
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    model.config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder, model


SCHEMES = {
    "awq": awq(),
    "awq-32": awq(32),
    "awq-128": awq(128),
    "awq-channel": awq(-1),
    "awq-symmetric": awq(symmetric=True),
    "gptq": gptq(),
    "gptq-symmetric": gptq(group_size=128, sym=True),
    "gptq-channel": gptq(group_size=-1),
    "gptq-v2": gptq(checkpoint_format="gptq_v2"),
    "gptq-desc-act": gptq(group_size=32, desc_act=True),
    "gptq-8": gptq(8, 32),
    "gptq-8-desc-act": gptq(8, sym=True, desc_act=True),
    "compressed-int4": compressed(),
    "compressed-int4-asymmetric": compressed(group_size=32, symmetric=False),
    "compressed-int4-actorder": compressed(actorder="group"),
    "compressed-int8-packed": compressed(8, -1, symmetric=False),
    "compressed-int8": compressed(8, -1, packed=False),
    "compressed-int8-asymmetric": compressed(8, 64, symmetric=False, packed=False),
    "compressed-fp8-block": fp8("block", "compressed-tensors"),
    "compressed-fp8-channel": fp8("channel", "compressed-tensors"),
    "compressed-mxfp4": mxfp4(),
    "fp8-block": fp8("block"),
    "fp8-block-ue8m0": fp8("block", powers_of_two=True),
    "fp8-channel": fp8("channel"),
    "fp8-tensor": fp8("tensor"),
    "fp8-fp4": mxfp4("fp8"),
    "modelopt-nvfp4": nvfp4(),
    "compressed-nvfp4": nvfp4("compressed-tensors"),
    "auto-round-3": auto_round(3),
}
