"""Recurrent layers' ops on a CPU, beside the FMA peak and the memory bandwidth of the same run.

    python benchmarks/cpu_recurrent.py [CASE ...] [--threads N]

A prompt is bound by arithmetic: for each element of its state, a token needs four multiplies or
multiply-adds in DeltaNet, and three in Mamba-2. A decode reads its state once and writes it back;
the ratio counts only the reading, and for a convolved prompt only that of its input. One thread is
timed by its CPU time, which other programs disturb less. Results are checked against the reference.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from whimbrel import _native
from whimbrel.backends.cpu import CpuBackend
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.batch import Batch
from whimbrel.ops.recurrent import Convolution, Decay

PROMPT = 512
COLD_BYTES = 1 << 29  # of the layers' states together: far more than the processor's caches
PROBE_OPERATIONS = 10**9  # for each thread


def normal(ops: CpuBackend, rows: int, width: int) -> np.ndarray:
    """Random rows, aligned as an op's result is."""
    out = ops.tensor.scratch(rows, width)
    out[:] = np.random.default_rng([rows, width]).standard_normal(out.shape, np.float32)
    return out


@dataclass
class Scan:
    op: str
    key_heads: int
    heads: int
    value_dim: int
    key_dim: int = 128

    @property
    def size(self) -> int:
        return self.heads * self.key_dim * self.value_dim

    @property
    def multiplies(self) -> int:
        return self.size * (4 if self.op == "gated_delta_rule" else 3)

    def arguments(self, ops: CpuBackend, tokens: int) -> tuple:
        keys = self.key_heads * self.key_dim
        mixed = normal(ops, tokens, 2 * keys + self.heads * self.value_dim)
        q, k, v = np.split(mixed, [keys, 2 * keys], axis=1)
        q, k = (ops.view(x, (tokens, self.key_heads, -1)) for x in (q, k))
        v = ops.view(v, (tokens, self.heads, -1))
        dt, beta = np.split(normal(ops, tokens, 2 * self.heads), 2, axis=1)
        bias, skip = normal(ops, 2, self.heads)
        decay = Decay(np.geomspace(0.005, 16, self.heads, dtype=np.float32), bias)
        return q, k, v, dt, beta if self.op == "gated_delta_rule" else skip, decay


@dataclass
class Conv:
    channels: int
    taps: int = 4
    op = "causal_conv"

    @property
    def size(self) -> int:
        return (self.taps - 1) * self.channels

    def arguments(self, ops: CpuBackend, tokens: int) -> tuple:
        weight = ops.upload(normal(ops, self.taps, self.channels))
        return normal(ops, tokens, self.channels), Convolution(weight, silu=True)


CASES = {
    "delta16": Scan("gated_delta_rule", 16, 16, 128),  # Qwen3.5-2B
    "delta32": Scan("gated_delta_rule", 16, 32, 128),  # Qwen3.5-35B-A3B
    "mamba": Scan("selective_scan", 8, 64, 64),  # Nemotron 3 Nano
    "conv": Conv(6144),  # Qwen3.5-2B
}


def batch_of(requests: int, cached: int, new: int) -> Batch:
    """Equal requests, each of which has the page of its own number."""
    own, rows = np.arange(requests + 1, dtype=np.int32), np.zeros(requests * new, np.int32)
    lengths, decodes = np.full(requests, cached + new, np.int32), requests * (new == 1)
    return Batch(rows, rows, rows, own * new, lengths, own, own, None, decodes, new, cached + new)


def prepare(ops: CpuBackend, case: Scan | Conv, requests: int, new: int, layers: int) -> Callable:
    """Check a first step and a second, and return the recording of the second for all layers."""
    spec = CacheSpec((case.size,), "float32", kind="state")
    arguments, results = case.arguments(ops, requests * new), []
    for each in ops, ReferenceBackend():
        op, state = getattr(each.recurrent, case.op), each.attention.allocate_cache(spec, requests)
        results.append([op(*arguments, state, batch_of(requests, n, new)) for n in (0, new)])
    np.testing.assert_allclose(*results, atol=2e-5 * np.abs(results[1]).max(), equal_nan=False)

    op, batch = getattr(ops.recurrent, case.op), batch_of(requests, new, new)
    states = np.split(ops.attention.allocate_cache(spec, layers * requests), layers)

    def step() -> None:
        for state in states:
            op(*arguments, state, batch)

    return ops.record(step)


def best(ops: CpuBackend, *works: Callable[[], object], rounds: int = 15) -> list[float]:
    """The shortest time of each function, over alternating runs."""
    clock = time.thread_time if ops.threads == 1 else time.perf_counter
    times = [np.inf] * len(works)
    for _ in range(rounds):
        for index, work in enumerate(works):
            started = clock()
            work()
            times[index] = min(times[index], clock() - started)
    return times


def measure(ops: CpuBackend, name: str, cold: np.ndarray) -> None:
    case, operations = CASES[name], PROBE_OPERATIONS * ops.threads
    reads = [partial(ops.native.probe_memory, cold, streams) for streams in (1, 4, 16)]

    def report(work: str, seconds: float, ratio: float, limit: str) -> None:
        print(f"{f'{name}, {work}':30}{1e6 * seconds:8.0f} µs a layer{ratio:6.0%} of {limit}")

    def against_memory(work: str, step: Callable, layers: int, bytes_each: int) -> None:
        ours, *probes = best(ops, step, *reads)
        bandwidth = cold.nbytes / min(probes)
        ratio = layers * bytes_each / ours / bandwidth
        report(work, ours / layers, ratio, f"reading at {bandwidth / 1e9:.0f} GB/s")

    prompt = prepare(ops, case, 1, PROMPT, 2)
    if isinstance(case, Conv):
        against_memory(f"a prompt of {PROMPT}", prompt, 2, 4 * PROMPT * case.channels)
    else:
        multiply = partial(ops.native.probe_arithmetic, _native.Arithmetic.float32, operations)
        ours, probe = best(ops, prompt, multiply)
        peak = operations / probe
        ratio = 2 * case.multiplies * PROMPT / (ours / 2) / peak
        report(f"a prompt of {PROMPT}", ours / 2, ratio, f"{peak / 1e9:.0f} GFLOP/s")
    for requests in 1, 16:
        layers = COLD_BYTES // (4 * case.size * requests)
        decode = prepare(ops, case, requests, 1, layers)
        against_memory(f"decode of {requests}", decode, layers, 4 * case.size * requests)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    ops, cold = CpuBackend("float32", options.threads), np.ones(COLD_BYTES, np.uint8)
    print(ops.description)
    for name in options.cases or CASES:
        measure(ops, name, cold)


if __name__ == "__main__":
    main()
