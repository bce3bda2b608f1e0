"""Compiles every kernel for a GPU that is not here: `python -m ...cross_compile sm_89`.

It runs the ops on a GPU whose launches only compile. That needs a process of its own, since
Triton cannot both interpret and compile. For Hopper, it also searches the machine code for races.
"""

import importlib
import os
import pkgutil
import re
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from tests.backends.cuda import cases
from tests.backends.cuda.hazards import find_hazards
from tests.backends.cuda.sweep import H100, border_sizes
from tests.backends.cuda.weights import BASIC, PORTABLE, gate_and_up, random_weight
from tests.support import lora
from tests.support.gpu import HostOnlyBackend, normal, paged_batch
from tests.support.recurrent import Conv, Delta, Mamba
from whimbrel.backends import cuda
from whimbrel.backends.cpu import CpuBackend
from whimbrel.backends.cuda import tuning
from whimbrel.backends.cuda.gpu import Gpu, launch_key
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.linear import rotation
from whimbrel.backends.cuda.linear.kernels import products as product_kernels
from whimbrel.backends.cuda.linear.ops import gemm
from whimbrel.backends.cuda.linear.staging import stage_inputs
from whimbrel.backends.cuda.mla import latent_attention
from whimbrel.backends.cuda.moe.host import HostMoe
from whimbrel.backends.cuda.targets import TARGETS, force_target
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.activation import GELU_TANH, RELU2, SILU
from whimbrel.ops.attention import Rotary, Variant
from whimbrel.ops.batch import GroupPages
from whimbrel.ops.hyper_connection import Mixing
from whimbrel.ops.indexer import IndexFormat, IndexOperands, IndexVectors
from whimbrel.ops.mla import LatentFormat, Latents, PartialRope, UpProjection
from whimbrel.ops.moe import Routing
from whimbrel.ops.norm import Norm
from whimbrel.ops.speculation import Runs, TreeShape
from whimbrel.ops.tree import new_tree
from whimbrel.runner.sampling_states import SamplingStates


def pretend_driver(name):
    """Have Triton compile for the GPU `name`."""
    sm = TARGETS[name].sm
    target = GPUTarget("cuda", sm, 32) if sm else GPUTarget("hip", name, 64)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: name,
            get_current_stream=lambda _: 0,
        )
    )


def holds_tensor(value):
    if isinstance(value, tuple):
        return any(map(holds_tensor, value))
    return isinstance(value, torch.Tensor)


def open_compiler(name, dtype="bfloat16", deterministic=False, choices=None):
    """A back end, and the list that gets each kernel that it compiles."""
    (sm, shared), compiled, by_key = choices or TARGETS[name], [], {}
    pretend_driver(name)

    class CompilingGpu(Gpu):
        def _run(self, kernel, grid, *arguments, **options):
            binary = kernel.warmup(*arguments, grid=grid, **options)
            assert kernel.arg_names[len(arguments) :] == ["SM"], binary.name
            if self.sm:  # `Gpu.launch` would take the kernel of an earlier launch with this key
                key = launch_key(kernel, arguments, options)
                assert by_key.setdefault(key, binary.hash) == binary.hash, key
                assert not holds_tensor(key), key
            compiled.append(binary)
            needed = binary.metadata.shared
            assert needed <= self.shared_memory, f"{binary.name} needs {needed} bytes: {options}"
            assert binary.metadata.num_warps * binary.metadata.target.warp_size <= 1024

    gpu = CompilingGpu(name, torch.device("cpu"), sm, 132, 2**36, shared, bandwidth=H100.bandwidth)
    return HostOnlyBackend(dtype, gpu=replace(gpu, deterministic=deterministic)), compiled


def products(ops, formats, token_counts, columns=2048):
    for name in formats:
        weight = ops.linear.pack(gate_and_up(name, 128, columns), gated=True)
        for tokens in token_counts:
            ops.linear.gated_linear(normal(ops, tokens, columns)[0], weight, SILU)
        ops.linear.embed(ops.zeros((3,), np.int32), weight)


def products_with_one_row(ops):
    """As a shared expert's gate has. Triton makes a constant of any argument that is 1."""
    for name in "dense", "int4", "fp8-block":
        weight = ops.linear.pack([random_weight(name, 1, 256)])
        for tokens in 1, 4:
            ops.linear.logits(normal(ops, tokens, 256)[0], weight)


def every_tile(ops, formats):
    for name in formats:
        kind = "logits" if name == "int8" else "gated"
        for case in cases.product(name, 8192, 2048, kind), cases.experts(name, 256, 256, 4, 2):
            trial = case(ops)
            for size in border_sizes(case, 600, ops.gpu):
                trial(size).run()


def experts(ops, formats):
    for name in formats:
        gate_up = ops.moe.pack_experts(4, [gate_and_up(name, 256, 256)] * 4, gated=True)
        down = ops.moe.pack_experts(4, [[random_weight(name, 256, 256)]] * 4)
        for tokens in (1, 512):
            weights, ids = ops.moe.route(ops.zeros((tokens, 4), np.float32), Routing(2, True))
            ops.moe.experts(normal(ops, tokens, 256)[0], gate_up, down, weights, ids, SILU)
            ops.moe.experts(normal(ops, tokens, 256)[0], down, down, weights, ids, RELU2)


def rotations(ops):
    """The inputs of calibrated int4, in each of their layouts."""
    x, scales = normal(ops, 3, 768)[0], ops.zeros((4, 768), "bfloat16")
    ids, table = ops.zeros((6,), np.int32), ops.zeros((4, 3), np.int32)
    rotation.rotate(ops.gpu, x, scales)
    rotation.rotate(ops.gpu, x, scales, ids, 2)
    tiles = rotation.rotate_tiles(ops.gpu, x, scales, 64, table, ids)
    rotation.rotate_tiles(ops.gpu, tiles, scales, 64, table)


def adapters(ops, ranks):
    for rank in ranks:
        for tokens in (3, 40, 600):
            lora.run_all(ops, tokens, (1024, 1024), 2048, rank)


def host_experts(ops):
    # Nothing is sent, so the host would read garbage if it were called back.
    host = HostMoe(ops.gpu, torch.bfloat16, CpuBackend("bfloat16", 1), lambda _: None, None)
    gate_up = host.pack_experts(2, [gate_and_up("dense", 64, 64)] * 2, gated=True)
    down = host.pack_experts(2, [[random_weight("dense", 64, 64)]] * 2)
    x, routes = normal(ops, 1, 64)[0], (ops.zeros((1, 2), kind) for kind in ("f4", "i4"))
    host.experts(x, gate_up, down, *routes, SILU, x)


def attention(ops, dims):
    batch = paged_batch(ops, [(500, 1), (0, 200)])
    for dim in dims:
        q, k, v = (normal(ops, 201, heads, dim)[0] for heads in (8, 2, 2))
        cache = ops.attention.allocate_cache(CacheSpec((2, 2, dim), ops.dtype.name), 16)
        norm = Norm(ops.zeros((dim,), np.float32), 0.1)
        ops.attention.rope_store(
            q, k, v, Rotary(ops.zeros((9, dim), np.float32), norm, norm), cache, batch
        )
        ops.attention.attention(q, cache, batch, 1.0)
        ops.attention.attention(q, cache, replace(batch, max_queries=32), 1.0)


def every_variant_at_once(ops):
    batch = paged_batch(ops, [(500, 1), (0, 200)])
    batch, (q, k, v) = replace(batch, masks=batch.tokens), (normal(ops, 201, 2, 256)[0],) * 3
    cache = ops.attention.allocate_cache(CacheSpec((2, 2, 256), "float8_e4m3fn"), 16)
    numbers = ops.zeros((9,), np.float32)
    for cos_sin in None, ops.zeros((9, 32), np.float32):
        ops.attention.rope_store(q, k, v, Rotary(cos_sin, query_scales=numbers), cache, batch)
    ops.attention.attention(
        q, cache, batch, 1.0, Variant(window=9, chunk=99, soft_cap=2.0, sinks=numbers)
    )


def encoder_attention(ops):
    batch, (q, *_) = paged_batch(ops, [(0, 1), (0, 200)]), normal(ops, 201, 2, 32)
    cache = ops.attention.allocate_cache(CacheSpec((2, 2, 32), ops.dtype.name), 16)
    ops.attention.encoder_attention([q] * 3, Rotary(None), cache, batch, 1.0, window=65)


def the_rest(ops):
    x, ids, logits = (
        normal(ops, 2, 4096)[0],
        ops.zeros((2,), np.int32),
        ops.zeros((2, 128_256), "f4"),
    )
    ops.norm.add_rms_norm(x, x, Norm(ops.zeros((4096,), np.float32), 0.1))
    ops.activation.gate(x, x, GELU_TANH)
    ops.activation.multiply(x, x, sigmoid=True)
    ops.activation.relu2(x)
    ops.activation.gelu(x)
    ops.activation.gelu(x, tanh=True)
    ops.activation.clamp(x, -1.0, 2.0)
    ops.tensor.scale_rows(x, logits[:, :1])
    ops.moe.route(logits[:, :256], Routing(8, True, "sigmoid", 2.5, 8, 4, logits[0]))
    stage_inputs(ops.gpu, x, fp8=True)
    ops.tensor.take_rows(x, ids)
    ops.linear.linear(x, ops.linear.pack([random_weight("int4-shuffled", 64, 4096)]))
    ops.linear.logits(
        normal(ops, 256, 256)[0], ops.linear.pack([random_weight("dense", 256, 256)]), 2.0, 30.0
    )
    state = SamplingStates(ops, 2, 128_256).state
    ops.sampling.fill_pending(ids, ids, state)
    ops.sampling.process_logits(logits, ids, state)
    ops.sampling.logprobs(logits, ops.sampling.sample(logits, ids, ids, state), 2)


def latent_inputs(ops):
    batch = paged_batch(ops, [(500, 1), (0, 256)])
    table, norm = ops.zeros((9, 64), np.float32), Norm(ops.zeros((512,), np.float32), 0.1)
    q, x = normal(ops, 257, 64, 576)[0], normal(ops, 257, 1024)[0]
    return batch, ops.mla.key_ranges(batch), norm, PartialRope(table), q, x


def indexer(ops):
    """Returns the chosen keys."""
    batch, ranges, norm, rope, q, x = latent_inputs(ops)
    for encoding in ("fp8", "mxfp4"):
        format = IndexFormat(128, encoding, hadamard=True)
        keys = IndexVectors(*(ops.attention.allocate_cache(spec, 16) for spec in format.specs()))
        ops.indexer.store_index_keys(
            x[:, :128], replace(norm, weight=norm.weight[:128]), rope, format, keys, batch
        )
        queries = ops.indexer.index_queries(
            q[..., :128], x[:, :64], batch.positions, rope, format, (1, 1)
        )
        operands = IndexOperands(*queries, keys, format, ranges)
        chosen = ops.indexer.select(operands, 128)
        ops.indexer.select(operands._replace(ranges=replace(ranges, masks=batch.tokens)), 128)
    return chosen


def deepseek(ops):
    batch, ranges, norm, rope, q, x = latent_inputs(ops)
    table, chosen = rope.cos_sin, indexer(ops)
    ops.mla.rotate(q, batch.positions, rope)
    for dtype, own in ("bfloat16", None), ("float8_e4m3fn", chosen):
        format = LatentFormat(512, 64, dtype)
        keys = Latents(ops.attention.allocate_cache(format.spec(), 16), ranges, own)
        ops.mla.store_latents(x[:, :576], norm, rope, format, keys.cache, batch)
        ops.mla.attend(q[:1, :, :512], q[:1, :, 512:], [keys], format, 1.0)
    ops.mla.attend(
        q[..., :512], q[..., 512:], [keys, keys], format, 1.0, whole_values=True, sinks=table
    )
    stacks = (
        ops.linear.pack_stack(2, [[random_weight("dense", *shape)]] * 2)
        for shape in ((512, 128), (128, 512))
    )
    parts, up = (q[:, :2, :128], q[:, :2, 512:]), UpProjection(*stacks, 2)
    latent_attention.expanded(ops.gpu, *parts, up, keys._replace(chosen=None), format, 1.0, 0)

    state = ops.attention.allocate_cache(CacheSpec((1024,), "float32"), 16)
    ops.mla.compress(*x.chunk(2, 1), ops.zeros((128, 512), np.float32), state, batch, overlap=False)
    streams, mixing = ops.hyper_connection.spread_streams(x, 4), Mixing(table, table, 0.1, 0.1, 20)
    ops.hyper_connection.write_streams(
        x,
        streams,
        ops.hyper_connection.read_streams(streams, ops.zeros((257, 24), "f4"), mixing)[1],
    )


def recurrent(ops):
    """The sizes of Qwen3.5 and of Mamba-2, for a decode beside a prompt, and for draft tokens."""
    mixers = Conv(512, 4), Conv(512, 3, plain=True), Delta(2, 4, 128, 128), Mamba(1, 4, 128, 64)
    on_hopper = [Mamba(1, 4, 128, 80)] if ops.gpu.sm == 90 else []  # which its own kernel refuses
    for mixer in *mixers, *on_hopper:
        state = mixer.state(ops)
        mixer.run(ops, state, [(500, 1), (0, 200)])
        mixer.run(ops, state, [(9, 4)] * 2, keep=[0, 2])


def speculation(ops):
    trees, tree, batch = (
        ops.speculation,
        new_tree(ops, 2, TreeShape(5, 4, 8)),
        paged_batch(ops, [(9, 8)] * 2),
    )
    trees.grow(tree, 1, tree.frontier, tree.scores, tree.rows)
    trees.grow(tree, 1, batch.tokens.view(8, 2), tree.scores, None)
    trees.place_frontier(tree, batch)
    trees.place_nodes(tree, batch, tree.req_indices)
    runs, window = Runs(tree.rows, tree.tokens, tree.rows), GroupPages(*[batch.slots] * 3)
    for border, groups in (0, {}), (64, {"window": window}):
        trees.walk(tree, 0, batch, tree.rows, 2, border)
        trees.shift_rows(replace(batch, groups=groups), tree.rows, runs, 64)
    trees.keep_runs(tree, tree.rows, runs)
    trees.fill_latest(tree.masks, tree.rows, runs, 2**31 - 1)
    trees.fill_bonus_tokens(tree.accept_slots, tree.accept_lens, tree.rows, 6)
    trees.fill_accept_out_cache_loc(tree.accept_slots, batch.slots, tree.accept_slots)
    trees.compact(
        ops.attention.allocate_cache(CacheSpec((2, 8, 128), "bfloat16"), 2), batch.slots, tree
    )


def launchable():
    """The names of the public functions that take `SM` and ask which program they are."""
    names = [info.name for info in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")]
    return {
        name
        for module in map(importlib.import_module, names)
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction) and name[0] != "_"
        if "program_id" in value.src and "SM" in value.arg_names
    }


def the_search_finds_a_race(ops, compiled):
    """Triton's GEMM, compiled without its wait, overwrites weights that are being multiplied."""
    gpu, weight = ops.gpu, ops.linear.pack([random_weight("int8", 256, 2048)])
    x, out = normal(ops, 64, 2048)[0], normal(ops, 64, 256)[0]
    unguarded = triton.jit(product_kernels.gemm.fn)  # a copy, since each kernel has its own cache
    with patch.multiple(product_kernels, gemm=unguarded, await_product=_no_wait):
        gemm(gpu, x, weight, out, tuning.Tile(64, 128, 128, 8, 3), Epilogue())
    assert find_hazards(compiled.pop())


@triton.jit
def _no_wait(sums, SM: tl.constexpr):
    return sums


def assert_no_hazards(compiled):
    binaries = {binary.hash: binary for binary in compiled}.values()
    hazards = [found[0] for found in map(find_hazards, binaries) if found]
    assert not hazards, "\n".join(hazards)


def the_deterministic_tiles():
    """Those of Hopper, which has the most that are not used without the flag."""
    ops, compiled = open_compiler("sm_90", deterministic=True)
    products(ops, ["dense", "fp8-block"], [1, 64])
    ops.linear.logits(normal(ops, 128, 64)[0], ops.linear.pack([random_weight("dense", 2**15, 64)]))
    experts(ops, ["dense", "int4"])
    attention(ops, [128, 256])
    recurrent(ops)
    assert_no_hazards(compiled)
    return compiled


def index_logits_are_block_scaled(compiled):
    codes = [binary.asm["ptx"] for binary in compiled if binary.name == "index_logits"]
    products = {name for code in codes for name in re.findall(r"mma\.sync\S+", code)}
    assert all(".block_scale." in name for name in products), products
    assert {name.split(".")[-3] for name in products} == {"e4m3", "e2m1"}, products


def nothing_is_nvidias_or_fnuz(compiled):
    """FP8 is converted by way of subnormal floats, and never by AMD's own instructions."""
    for binary in compiled:
        assert "inline_asm" not in binary.asm["ttir"], binary.name
        assert not re.search(r"^\s+v_\w*(fp8|f8f6f4)", binary.asm["amdgcn"], re.M), binary.name
        assert ".amdhsa_float_denorm_mode_32 3" in binary.asm["amdgcn"], binary.name


def other_targets_on_hopper():
    """As `WHIMBREL_GPU_TARGET` runs them: with no `wgmma`, whose race they do not guard against."""
    for name in "gfx942", "sm_120":
        ops, compiled = open_compiler("sm_90", choices=force_target(name, TARGETS["sm_90"]))
        products(ops, ["int4"], [64])
        if name == "sm_120":
            indexer(ops)
        assert not any("wgmma" in binary.asm["ptx"] for binary in compiled)
    del os.environ["DISABLE_MMA_V3"]


def main(name):
    ops, compiled = open_compiler(name)
    products(ops, BASIC, [1, 16, 32, 256])
    products(ops, PORTABLE, [16, 256])
    products_with_one_row(ops)
    products(ops, ["int6", "int8-asymmetric"], [256])  # the most scales
    products(ops, ["int4"], [1], columns=8192)  # more than Hopper's kernel takes in one step
    with patch.object(tuning, "_HELD_BYTES", 0):  # as if it were large enough to be prefetched
        products(ops, ["dense", "int4"], [1, 4], columns=2**14)
    experts(ops, ["dense", "int4", "nvfp4"])
    rotations(ops)
    host_experts(ops)
    adapters(ops, [16, 512])
    attention(ops, [64, 128, 256, 512])
    every_variant_at_once(ops)
    encoder_attention(ops)
    the_rest(ops)
    deepseek(ops)
    recurrent(ops)
    speculation(ops)
    if name == "sm_90":
        every_tile(ops, [*BASIC, "fp8-channel"])
        cases.attention(cases.prompts, 8, 2, 128, fp8=True)(ops)(70).run()
        assert_no_hazards(compiled)
        compiled += the_deterministic_tiles()
        other_targets_on_hopper()
        if triton.__version__.startswith("3.6."):  # the version that is known to make that race
            the_search_finds_a_race(ops, compiled)
    elif name == "sm_120":
        index_logits_are_block_scaled(compiled)
    elif name.startswith("gfx"):
        nothing_is_nvidias_or_fnuz(compiled)
    missed = (launchable() | HOPPER_ONLY) - {binary.name for binary in compiled}
    unused = {"sm_90": set(), "sm_120": HOPPER_ONLY | {"widen_mxfp4"}}.get(name, HOPPER_ONLY)
    assert missed == unused, f"never compiled: {missed}"

    exact, _ = open_compiler(name, "float32")
    products(exact, ["dense", "int4"], [16])
    rotations(exact)
    attention(exact, [128, 512])
    recurrent(exact)
    adapters(exact, [512])


HOPPER_ONLY = {
    *(f"hopper_{name}" for name in ("prefill", "fp8_prefill", "attend", "index_logits", "scan")),
    *("hopper_gemv", "hopper_gemm", "hopper_skinny_gemm", "compact_tiles"),
    *("hopper_stepwise", "prepare_tokens"),
}

if __name__ == "__main__":
    main(sys.argv[1])
