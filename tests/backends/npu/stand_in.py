"""A stand-in for `torch_npu` on the CPU, written from its documentation for Atlas A2 and A3.

Each op has the real signature, less the arguments that Whimbrel has no use for. It asserts the
documented limits, and computes the documented formula in float32. The pages are in the repository
Ascend/op-plugin, under docs/zh/custom_APIs/torch_npu.
"""

from collections import Counter
from functools import wraps
from types import SimpleNamespace

import torch

__version__ = "stand-in"
HALVES = torch.float16, torch.bfloat16
FLOATS = *HALVES, torch.float32

calls = Counter()
npu = SimpleNamespace(
    jit_compile=True,
    get_device_name=lambda device_name=None: "Ascend910B3",
    is_bf16_supported=lambda including_emulation=False: True,
    set_compile_mode=lambda jit_compile=False: setattr(npu, "jit_compile", jit_compile),
)


def counted(op):
    @wraps(op)
    def call(*args, **keywords):
        calls[op.__name__] += 1
        return op(*args, **keywords)

    return call


def _normed(x, gamma, epsilon):
    assert x.dtype in FLOATS and x.shape[x.ndim - gamma.ndim :] == gamma.shape
    axes = tuple(range(-gamma.ndim, 0))
    rstd = (x.float().square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return (x.float() * rstd * gamma.float()).to(x.dtype), rstd


@counted
def npu_rms_norm(self, gamma, epsilon=1e-06):
    assert 2 <= self.ndim <= 8 and gamma.dtype in (self.dtype, torch.float32)
    return _normed(self, gamma, epsilon)


@counted
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-06):
    assert x1.numel() and x1.shape == x2.shape and x1.dtype == x2.dtype == gamma.dtype
    return *_normed(x1 + x2, gamma, epsilon), x1 + x2


@counted
def npu_swiglu(self, dim=-1):
    assert self.numel() and self.is_contiguous() and self.dtype in FLOATS
    assert self.shape[dim] % 2 == 0
    a, b = self.float().chunk(2, dim)
    return (a * a.sigmoid() * b).to(self.dtype)


@counted
def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    """For the layout BSND."""
    assert not npu.jit_compile and rotary_mode == "half" and self.numel()
    (b, s, n, d), shapes = self.shape, {r1.shape, r2.shape}
    assert b < 1000 and n < 1000 and d < 896 and d % 2 == 0 and self.dtype in FLOATS
    assert shapes in ({(1, s, 1, d)}, {(b, s, 1, d)}, {(b, s, n, d)})
    assert r1.abs().max() <= 1 and r2.abs().max() <= 1
    cos, sin = (r.to(self.dtype).float() for r in (r1, r2))  # as its source does
    x1, x2 = self.float().chunk(2, -1)
    return (self.float() * cos + torch.cat([-x2, x1], -1) * sin).to(self.dtype)


@counted
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
):
    """For paged attention in the layout BNSD, with a cache `[blocks, heads, block_size, D]`."""
    given = [each for each in (query, key, value, atten_mask, block_table) if each is not None]
    assert all(each.is_contiguous() for each in given) and input_layout == "BNSD"
    assert query.dtype == key.dtype == value.dtype and query.dtype in HALVES
    (b, n, s, d), kv_heads = query.shape, num_key_value_heads or num_heads
    assert key.shape == value.shape == (len(key), kv_heads, block_size, d)
    assert n == num_heads <= 256 and n % kv_heads == 0 and n // kv_heads <= 64
    assert 0 < b <= 65536 and d <= 512 and d % 16 == 0
    assert 0 < block_size <= 512 and block_size % (16 if s == 1 else 128) == 0

    lengths = actual_seq_lengths_kv
    assert type(lengths) is list and [type(length) for length in lengths] == [int] * b
    assert actual_seq_lengths == [s] * b and (s > 1 or max(lengths) <= 262144)
    blocks = [-(-length // block_size) for length in lengths]
    assert block_table.dtype == torch.int32 and block_table.ndim == 2 and len(block_table) == b
    assert block_table.shape[1] >= max(blocks) and sum(blocks) <= len(key)
    assert block_table.min() >= 0 and block_table.max() < len(key)

    assert sparse_mode in (0, 3) and (atten_mask is None or atten_mask.dtype == torch.bool)
    is_causal = sparse_mode == 3 and s > 1  # a decode ignores the mode
    if is_causal:
        assert atten_mask.equal(atten_mask.new_ones(2048, 2048).triu(1))
    elif atten_mask is not None:
        assert atten_mask.shape[:3] == (b, 1, s)
        assert atten_mask.shape[3] >= block_table.shape[1] * block_size

    out = torch.empty_like(query)
    for i, length in enumerate(lengths):
        k, v = (
            each[block_table[i, : blocks[i]]].transpose(0, 1).flatten(1, 2)[:, :length]
            for each in (key, value)
        )
        k, v = (each.float().repeat_interleave(n // kv_heads, 0) for each in (k, v))
        scores = query[i].float() @ k.mT * scale
        if is_causal:
            scores += scores.new_full((s, length), -torch.inf).triu(length - s + 1)
        elif atten_mask is not None:
            scores += torch.where(atten_mask[i, :, :, :length], -torch.inf, 0 * scores)
        out[i] = scores.softmax(-1) @ v
    return out, query.new_zeros(1, dtype=torch.float32)
