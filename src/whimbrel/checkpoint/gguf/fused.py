"""Lists the three parts of a fused `attn_qkv` as tensors of their own.

llama.cpp's converter writes one for MiMo-V2.5, and for any family with `--fuse-qkv`.
"""

from dataclasses import replace

from whimbrel.checkpoint.gguf.keys import Count, Keys, LayerCount, Size
from whimbrel.core.errors import CheckpointError


def split_qkv(keys: Keys) -> None:
    """Replace each attention layer's `attn_qkv` in the header by `attn_q`, `attn_k` and `attn_v`.

    Their shapes are checked when they are read, like any other.
    """
    tensors = keys.header.tensors
    for layer in range(keys.get("block_count", LayerCount)):
        # A recurrent layer has an `attn_qkv` too, but no `attn_output`.
        if not (keys.has(layer, "attn_qkv.weight") and keys.has(layer, "attn_output.weight")):
            continue
        key_rows, value_rows = _key_and_value_rows(keys, layer)
        for ending in "weight", "bias":
            if (fused := tensors.pop(f"blk.{layer}.attn_qkv.{ending}", None)) is None:
                continue
            counts = fused.shape[0] - key_rows - value_rows, key_rows, value_rows
            if min(counts) < 1:
                raise CheckpointError(f"tensor {fused.name} does not fit the numbers of heads")
            start = fused.start
            for part, rows in zip("qkv", counts, strict=True):
                name = f"blk.{layer}.attn_{part}.{ending}"
                tensors[name] = replace(
                    fused, name=name, shape=(rows, *fused.shape[1:]), start=start
                )
                start += tensors[name].size


def _key_and_value_rows(keys: Keys, layer: int) -> tuple[int, int]:
    heads = keys.get("attention.head_count")
    kv_heads = keys.get("attention.head_count_kv", Count | list[Count], heads)
    if isinstance(kv_heads, list):
        kv_heads = kv_heads[layer] if layer < len(kv_heads) else 0
    # Gemma 4's heads differ in width by layer, and MiMo's keys are wider than its values.
    values = kv_heads * keys.header.tensors[f"blk.{layer}.attn_output.weight"].shape[-1] // heads
    key_width = keys.get("attention.key_length", Size, 1)
    return values * key_width // keys.get("attention.value_length", Size, key_width), values
