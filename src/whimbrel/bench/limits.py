"""How fast a device could run a model if reading and multiplying its weights were all the work."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from whimbrel._native import Matrix
from whimbrel.backends.cpu import CpuBackend
from whimbrel.core.sampling import SamplingParams
from whimbrel.engine import Engine
from whimbrel.llm import LLM

_PROBE_BYTES = 1 << 30  # for every four threads up to 32: far more than their caches
_PROBE_STREAMS = 1, 4, 16  # that a thread reads side by side; processors differ in which is best
_PROBE_OPERATIONS = 2 * 10**10  # for each thread


@dataclass(frozen=True)
class Product:
    """One matrix product of the forward pass."""

    nbytes: float  # that one token needs; for experts, those it is routed to
    operations: float  # for one row
    arithmetic: Any  # the device's name for it
    per_request: bool  # like the head, which takes only a request's last row


@dataclass(frozen=True)
class SpeedLimits:
    products: list[Product]
    bandwidth: float  # bytes per second
    peaks: dict[Any, float]  # operations per second

    def tokens_per_second(self, tokens: int, requests: int) -> float:
        """The limit for steps of `tokens` tokens: the lower of those of memory and arithmetic."""
        reading = sum(product.nbytes for product in self.products) / self.bandwidth
        multiplying = sum(
            product.operations
            * (requests if product.per_request else tokens)
            / self.peaks[product.arithmetic]
            for product in self.products
        )
        return tokens / max(reading, multiplying)


def speed_limits(llm: LLM) -> SpeedLimits | None:
    """Measure the model's device, if it has just one. Only the CPU and CUDA back ends can."""
    ops = llm._engine.ops
    if not isinstance(llm._engine, Engine) or ops.moe.is_offloaded:
        return None
    if isinstance(ops, CpuBackend):
        return _cpu_limits(llm, ops)
    return _gpu_limits(llm) if ops.name == "cuda" else None


def _cpu_limits(llm: LLM, ops: CpuBackend) -> SpeedLimits:
    """Measure the CPU with the model's own threads and instruction set."""
    products = _trace(llm, Matrix, ops.native.arithmetic_for)
    operations = _PROBE_OPERATIONS * ops.threads
    peaks = {
        kind: operations / _fastest(partial(ops.native.probe_arithmetic, kind, operations))
        for kind in {product.arithmetic for product in products}
    }
    return SpeedLimits(products, host_bandwidth(ops), peaks)


def host_bandwidth(ops: CpuBackend) -> float:
    """The bytes that a CPU back end's threads read from memory in a second."""
    size = _PROBE_BYTES * -(-min(ops.threads, 32) // 4)
    data = np.ones(min(size, ops.free_memory() // 2), np.uint8)
    probes = (partial(ops.native.probe_memory, data, streams) for streams in _PROBE_STREAMS)
    return len(data) / min(map(_fastest, probes))


def _gpu_limits(llm: LLM) -> SpeedLimits:
    from whimbrel.backends.cuda import CudaBackend, packing, probe

    ops = llm._engine.ops
    assert isinstance(ops, CudaBackend)
    products = _trace(llm, packing.Matrix, ops.arithmetic_for)
    peaks = {kind: probe.arithmetic_peak(kind) for kind in {each.arithmetic for each in products}}
    return SpeedLimits(products, probe.memory_bandwidth(), peaks)


def _trace(llm: LLM, packed: type[Any], arithmetic_for: Callable[[Any], Any]) -> list[Product]:
    """List the matrix products of one step on a prompt of two tokens."""
    ops, products = llm._engine.ops, []

    def watch(op: Callable[..., Any], x: Any, *arguments: Any) -> Any:
        for matrix in (argument for argument in arguments if isinstance(argument, packed)):
            used = arguments[3].shape[1] if op.__name__ == "experts" else 1
            nbytes, operations = matrix.nbytes / matrix.experts, 2 * matrix.rows * matrix.columns
            arithmetic = arithmetic_for(matrix)
            products.append(Product(used * nbytes, used * operations, arithmetic, len(x) == 1))
        return op(x, *arguments)

    families: dict[str, object] = dict.fromkeys(("linear", "gated_linear", "logits"), ops.linear)
    families["experts"] = ops.moe
    for name, family in families.items():
        setattr(family, name, partial(watch, getattr(family, name)))
    try:
        llm.generate([[0, 0]], SamplingParams(max_tokens=1), use_tqdm=False)
    finally:
        for name, family in families.items():
            delattr(family, name)
    return products


def _fastest(run: Callable[[], None]) -> float:
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)
