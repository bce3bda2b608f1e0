"""Cases for `sweep`: GPU ops on random inputs, beside plain PyTorch in float32."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch.nn.functional import normalize, silu, softplus

from tests.backends.cuda.sweep import Trial
from tests.backends.cuda.weights import gate_and_up, random_weight
from tests.support.gpu import paged_batch
from whimbrel.backends.cuda.attention.ops import choose_prompt_kernel
from whimbrel.backends.cuda.attention.paged import Attention
from whimbrel.backends.cuda.linear.ops import rounds_inputs
from whimbrel.backends.cuda.moe.ops import choose_expert_kernel
from whimbrel.backends.pytorch.arrays import torch_type
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.activation import SILU
from whimbrel.ops.attention import PLAIN
from whimbrel.ops.indexer import Columns, IndexFormat, IndexOperands, IndexVectors
from whimbrel.ops.mla import KeyRanges, LatentFormat, Latents
from whimbrel.ops.recurrent import Convolution, Decay

FLOAT8 = torch.float8_e4m3fn


def normal(ops, *shape, dtype=None):
    if ops.gpu.device.type == "meta":  # only shapes matter there, and this is much quicker
        return ops.gpu.empty(*shape, dtype=dtype or torch_type(ops.dtype))
    return torch.randn(shape, device=ops.gpu.device).to(dtype or torch_type(ops.dtype))


def as_floats(ops, parts):
    """Float32 weights `[rows, columns]` and bias `[rows]`."""
    weights = torch.cat([ops.upload(part.dequantize()) for part in parts])
    biases = [np.zeros(p.shape[0], np.float32) if p.bias is None else p.bias for p in parts]
    return weights, ops.upload(np.concatenate(biases))


def through_fp8(x):
    """`x` rounded to FP8 with a scale for each row, as the FP8 GEMM takes it."""
    scales = x.abs().amax(1, keepdim=True).clamp(min=1e-10) * (1 / 448)
    return (x * (1 / scales)).to(FLOAT8).float() * scales


def swiglu(y):
    gate, up = y.chunk(2, dim=-1)
    return silu(gate) * up


def product(name, rows, columns, kind="linear"):
    """The size is the number of tokens. `kind` is linear, gated or logits."""
    if kind == "gated":
        parts = gate_and_up(name, rows // 2, columns)
    else:
        parts = [random_weight(name, rows, columns, bias=kind == "linear")]

    def case(ops):
        packed = ops.linear.pack(parts, gated=kind == "gated")
        floats = cache(lambda: as_floats(ops, parts))

        def trial(tokens):
            x = normal(ops, tokens, columns)

            def expected():
                in_fp8 = rounds_inputs(ops.gpu, x, packed)
                y = torch.nn.functional.linear(
                    through_fp8(x.float()) if in_fp8 else x.float(), *floats()
                )
                return swiglu(y) if kind == "gated" else y

            if kind == "gated":
                return Trial(lambda: ops.linear.gated_linear(x, packed, SILU), expected, slack=1.5)
            return Trial(lambda: getattr(ops.linear, kind)(x, packed), expected)

        return trial

    return case


def experts(name, hidden, inner, count, top_k):
    """The size is the number of tokens. A few experts get most of them."""
    distinct = 3  # experts repeat these weights, which take long to make
    gate_ups = [gate_and_up(name, inner, hidden, seed, bias=True) for seed in range(distinct)]
    downs = [[random_weight(name, hidden, inner, seed)] for seed in range(distinct)]

    def case(ops):
        device, index = ops.gpu.device, torch.arange(count, device=ops.gpu.device) % distinct
        stacks = []
        for parts in gate_ups, downs:
            few = ops.moe.pack_experts(distinct, parts, gated=parts is gate_ups)
            tensors = {k: v[index] for k, v in vars(few).items() if isinstance(v, torch.Tensor)}
            stacks.append(replace(few, **tensors))
        floats = cache(lambda: [[as_floats(ops, p) for p in each] for each in (gate_ups, downs)])

        def trial(tokens):
            x, weights = (
                normal(ops, tokens, hidden),
                normal(ops, tokens, top_k, dtype=torch.float32),
            )
            ids = ops.gpu.empty(tokens, top_k, dtype=torch.int32)
            if device.type != "meta":
                ids.copy_(torch.rand(tokens, top_k, device=device).square() * (count + 1) - 1.5)

            _, tiles = choose_expert_kernel(ops.gpu, x, *stacks, ids.numel())
            in_fp8 = tiles[0].fp8_inputs

            def expected():
                total, rounded = 0, through_fp8 if in_fp8 else torch.clone
                for which, (first, second) in enumerate(zip(*floats(), strict=True)):
                    inner = swiglu(torch.nn.functional.linear(rounded(x.float()), *first))
                    y = rounded(inner.to(x.dtype).float()) @ second[0].T
                    chosen = (ids >= 0) & (ids % distinct == which)
                    total += y * (weights * chosen).sum(1, keepdim=True)
                return total

            slack = 5 if in_fp8 else 1.5  # a last bit of `inner` can tip it by an FP8 step
            return Trial(lambda: ops.moe.experts(x, *stacks, weights, ids, SILU), expected, slack)

        return trial

    return case


def decodes(count):
    """(cached, new) tokens of so many requests of mixed lengths, the first of them long."""
    return [(4200, 1), *((37 * i % 300, 1) for i in range(1, count))]


def prompts(count):
    """Two decodes, and then two requests of `count` new tokens."""
    return [(70, 1), (0, 1), (0, count), (190, count)]


def attention(requests_of, heads, kv_heads, dim, variant=PLAIN, *, fp8=False):
    """`requests_of` is `decodes` or `prompts`. Slots that hold no key hold NaN."""

    def case(ops):
        spec = CacheSpec((2, kv_heads, dim), "float8_e4m3fn" if fp8 else ops.dtype.name)

        def trial(size):
            requests = requests_of(size)
            batch = replace(paged_batch(ops, requests), max_keys=100_000)  # as a recording has it
            slots = paged_batch(ops, [(0, sum(pair)) for pair in requests]).slots
            q = normal(ops, len(batch.tokens), heads, dim)
            entries = normal(ops, len(slots), *spec.entry_shape, dtype=FLOAT8 if fp8 else None)
            pages = ops.attention.allocate_cache(spec, 1 + len(batch.pages))
            if ops.gpu.device.type != "meta":
                pages.view(torch.uint8).fill_(255)
                pages[slots // 64, :, :, slots % 64] = entries.view(pages.dtype)
            scale = 1.5 * dim**-0.5  # sharp enough that one wrong key shows

            def expected():
                queries = q.float().split([new for _, new in requests])
                seen = entries.float().repeat_interleave(heads // kv_heads, 2)
                pairs = zip(queries, seen.split([sum(pair) for pair in requests]), strict=True)
                return torch.cat(
                    [_attend(a, *b.unbind(1), scale, variant.window) for a, b in pairs]
                )

            operands = q, pages, batch, scale, variant
            slack = 8 if on_fp8_cores(ops, *operands) else 1
            return Trial(partial(ops.attention.attention, *operands), expected, slack)

        return trial

    return case


def on_fp8_cores(ops, q, cache, batch, scale, variant):
    """Whether this attention rounds its prompts' queries and weights to FP8."""
    rule = choose_prompt_kernel(ops.gpu, Attention(q, cache, batch, scale, variant, q))
    return rule.kernel == "hopper_prefill" and cache.dtype == torch.uint8


def _attend(q, keys, values, scale, window=None):
    """Causal, for the last tokens of one request. All are `[tokens, heads, dim]`."""
    place = torch.arange(len(keys), device=q.device)
    back = place[-len(q) :, None] - place
    scores = torch.einsum("qhd,khd->hqk", q, keys) * scale
    scores = scores.masked_fill((back < 0) | (back >= (window or len(keys))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def latent_attention(heads, *, fp8=False, chosen=None):
    """The size is the number of tokens, each of which sees 640 keys or some `chosen` of them."""
    length = 640

    def case(ops):
        format = LatentFormat(512, 64, "float8_e4m3fn" if fp8 else ops.dtype.name)
        plain, rotary = (
            normal(ops, length, 512, dtype=FLOAT8 if fp8 else None),
            normal(ops, length, 64),
        )
        scales = 1 + normal(ops, length, 4, dtype=torch.float32).abs() * fp8
        keys = torch.cat([plain.float() * scales.repeat_interleave(128, 1), rotary.float()], 1)
        stored = (
            [part.view(torch.uint8) for part in (plain, scales, rotary)] if fp8 else [plain, rotary]
        )
        pages = torch.cat(stored, 1).unflatten(0, (-1, 64)).flip(0)
        table = ops.upload(np.arange(len(pages), dtype=np.int32)[::-1])

        def trial(tokens):
            q, starts = normal(ops, tokens, heads, 576), ops.zeros((tokens,), np.int32)
            picks = np.random.default_rng(0).random((tokens, length)).argsort()[:, :chosen]
            picks = ops.upload(np.sort(picks).astype(np.int32))
            ranges = KeyRanges(starts + length, length, None, starts, table)
            latents = [Latents(pages, ranges, picks if chosen else None)]

            def expected():
                seen = keys[picks]
                return (q.float() @ seen.mT * 0.05).softmax(-1) @ seen[..., :512]

            parts = q[..., :512], q[..., 512:]
            return Trial(lambda: ops.mla.attend(*parts, latents, format, 0.05), expected)

        return trial

    return case


def index_logits(heads, *, paged):
    """The size is the number of tokens, which all see the same 1,280 FP8 keys."""
    length = 1280

    def case(ops):
        values = normal(ops, length, 128, dtype=FLOAT8)
        scales = normal(ops, length, 1, dtype=torch.float32).abs()
        stored = [part.view(torch.uint8)[None] for part in (values, scales)]
        if paged:
            stored = [part[0].unflatten(0, (-1, 64)).flip(0) for part in stored]
        table = ops.upload(np.arange(length // 64, dtype=np.int32)[::-1])

        def trial(tokens):
            q, starts = (
                normal(ops, tokens, heads, 128, dtype=FLOAT8),
                ops.zeros((tokens,), np.int32),
            )
            weights = normal(ops, tokens, heads, dtype=torch.float32)
            paging = {"tables": starts, "pages": table, "run": tokens} if paged else {}
            operands = IndexOperands(
                IndexVectors(q.view(torch.uint8), None), weights, IndexVectors(*stored),
                IndexFormat(128, "fp8"), KeyRanges(starts + length, length, **paging),
            )  # fmt: skip

            def expected():
                scores = (q.float() @ (values.float() * scales).T).relu()
                return torch.einsum("th,thk->tk", weights, scores)

            return Trial(lambda: ops.indexer.index_logits(operands, Columns(length)), expected)

        return trial

    return case


def _stateful(ops, requests, size, run, step):
    """A trial whose result is the outputs and then the new states, in rows of 256.

    `run(state, batch)` is the op. `step(rows, states)` advances the requests that have those rows,
    and returns their outputs and states. The page of a request with no cached tokens holds NaN.
    """
    batch, before = (
        paged_batch(ops, requests),
        normal(ops, len(requests), size, dtype=torch.float32),
    )
    own = torch.arange(len(requests), device=before.device).int()
    batch = replace(batch, page_starts=own, pages=own.flip(0))
    counts = np.array([new for _, new in requests])
    fresh = ops.upload(np.array([not cached for cached, _ in requests]))[:, None]
    pages = before.masked_fill(fresh, torch.nan).flip(0)[:, None]

    def joined(outputs, states):
        return torch.cat([outputs.float().flatten(), states.flatten()]).view(-1, 256)

    def actual():
        outputs = run(state := pages.clone(), batch)
        return joined(outputs, state.flip(0))

    def expected():
        states, rows, outputs = before.masked_fill(fresh, 0), [], []
        for t in range(counts.max()):
            going = ops.upload(np.flatnonzero(counts > t))
            rows.append(batch.query_starts[going] + t)
            output, states[going] = step(rows[-1], states[going])
            outputs.append(output)
        return joined(torch.cat(outputs)[torch.cat(rows).argsort()], states)

    return Trial(actual, expected)


def recurrence(requests_of, op, key_heads, heads, key_dim, value_dim):
    """Keys are much alike, which is the hard case for the chunked delta rule."""

    def case(ops):
        rate = torch.logspace(-3, 1, heads).to(ops.gpu.device)
        bias, skip = normal(ops, 2, heads, dtype=torch.float32)
        decay, is_delta = Decay(rate, bias), op == "gated_delta_rule"

        def trial(size):
            tokens = sum(new for _, new in requests_of(size))
            q, k = normal(ops, 2, tokens, key_heads, key_dim)
            k, v = k + k[:1], normal(ops, tokens, heads, value_dim)
            dt, beta = normal(ops, 2, tokens, heads)

            def step(rows, s):
                query, key = (
                    x[rows].float().repeat_interleave(heads // key_heads, 1) for x in (q, k)
                )
                value, delta = v[rows].float(), softplus(dt[rows] + bias)[..., None]
                s = (
                    s.view(-1, heads, value_dim, key_dim)
                    * (-rate[:, None] * delta).exp()[..., None]
                )
                update, passed = delta * value, skip[:, None] * value
                if is_delta:
                    query, key = normalize(query, dim=2) * key_dim**-0.5, normalize(key, dim=2)
                    error = value - (s * key[:, :, None]).sum(3)
                    update, passed = beta[rows].float().sigmoid()[..., None] * error, 0
                s = s + update[..., None] * key[:, :, None]
                return (s * query[:, :, None]).sum(3) + passed, s.flatten(1)

            run = partial(
                getattr(ops.recurrent, op), q, k, v, dt, beta if is_delta else skip, decay
            )
            checked = _stateful(ops, requests_of(size), heads * value_dim * key_dim, run, step)
            return checked._replace(slack=2)  # a chunk rounds the state and two more operands

        return trial

    return case


def convolution(requests_of, channels, taps=4):
    def case(ops):
        weight = normal(ops, taps, channels, dtype=torch.float32)
        conv = Convolution(weight, normal(ops, channels, dtype=torch.float32), silu=True)

        def trial(size):
            x = normal(ops, sum(new for _, new in requests_of(size)), channels)

            def step(rows, earlier):
                window = torch.cat([earlier.view(-1, taps - 1, channels), x[rows, None]], 1)
                return silu((window * weight).sum(1) + conv.bias), window[:, 1:].flatten(1)

            run = partial(ops.recurrent.causal_conv, x, conv)
            return _stateful(ops, requests_of(size), (taps - 1) * channels, run, step)

        return trial

    return case
