"""Measures a GPU's memory bandwidth and arithmetic peak, and times kernels."""

import statistics
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch

_BYTES = 2**32  # far more than any cache
_SIDE = 4096


def seconds(*works: Callable[[], object], repeats: int = 1, rounds: int = 15) -> list[float]:
    """The median time of each function, replayed from a graph. Runs alternate, as the GPU warms."""
    graphs = []
    for work in works:
        work()
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            for _ in range(repeats):
                work()
    marks = [_mark()]
    for graph in graphs * rounds:
        graph.replay()
        marks.append(_mark())
    torch.cuda.synchronize()
    times = [a.elapsed_time(b) / 1e3 / repeats for a, b in pairwise(marks)]
    return [statistics.median(times[i :: len(works)]) for i in range(len(works))]


def memory_bandwidth() -> float:
    """Bytes a second: the better of a sum, and a copy with reads and writes both counted."""
    size = min(_BYTES, torch.cuda.mem_get_info()[0] // 4)
    source = torch.randn(size // 2**20, 2**18, device="cuda")
    summed, copied = seconds(source.sum, partial(torch.empty_like(source).copy_, source))
    return source.nbytes / min(summed, copied / 2)


def arithmetic_peak(dtype: torch.dtype) -> float:
    """Operations a second in cuBLAS, on random numbers."""
    a, b = torch.randn(2, _SIDE, _SIDE, device="cuda").to(dtype)
    multiply = partial(torch.mm, a, b.T)
    if dtype == torch.float8_e4m3fn:
        one = torch.ones((), device="cuda")
        multiply = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    return 2 * _SIDE**3 / seconds(multiply, repeats=4)[0]


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
