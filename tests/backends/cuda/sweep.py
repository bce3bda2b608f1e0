"""Runs an op on both sides of every size at which the back end picks another kernel or tile.

The sizes are found by running the op on a GPU that only notes its launches, so they follow the
tuning tables. A *case* is a function of a back end. It returns a function of one size, such as a
number of tokens, which makes a `Trial`.
"""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch

from tests.support.gpu import HAS_GPU, HostOnlyBackend
from whimbrel.backends.cuda.gpu import Gpu

LAUNCHES = 50 if HAS_GPU else 1
H100 = Gpu(
    "H100", torch.device("meta"), 90, 132, 80 * 2**30, 227 * 1024,
    bandwidth=3_352_320_000_000, cuda=(13, 0),
)  # fmt: skip

_TOLERANCE = {"bfloat16": 2e-2, "float16": 2.5e-3, "float32": 2e-5}
_EVERY_SIZE_UP_TO = 300  # past it, sizes are tried a few percent apart, and changes are bisected


class Trial(NamedTuple):
    run: Callable[[], torch.Tensor]
    expected: Callable[[], torch.Tensor]  # float32 of the same shape, or integers to be equalled
    slack: float = 1.0  # a factor on the tolerance


def border_sizes(case, most, gpu=H100, dtype="bfloat16", describe=lambda *launch: launch):
    """1, `most`, and each pair of neighbouring sizes that launch differently.

    `describe` picks what counts from a kernel's name, its constants, and whether it is split,
    or returns `None` if nothing does.
    """
    launches = []

    class NotingGpu(Gpu):
        def _run(self, kernel, grid, *arguments, **options):
            named = dict(zip(kernel.arg_names, arguments, strict=False))
            constants = [value for name, value in named.items() if name.isupper()]
            is_split = named.get("splits", 1) > 1
            if launch := describe(kernel.fn.__name__, (constants, options), is_split):
                launches.append(launch)

    facts = {field.name: getattr(gpu, field.name) for field in fields(gpu)}
    trial = case(HostOnlyBackend(dtype, gpu=NotingGpu(**facts | {"device": H100.device})))

    @cache
    def choice(size):
        launches.clear()
        trial(size).run()
        return list(launches)

    def borders(low, high):
        if choice(low) == choice(high):
            return set()
        middle = (low + high) // 2
        return {low, high} if middle == low else borders(low, middle) | borders(middle, high)

    tried = [1]
    while (last := tried[-1]) < most:
        tried.append(min(last + 1 if last < _EVERY_SIZE_UP_TO else last * 17 // 16, most))
    return sorted({1, most}.union(*(borders(*pair) for pair in pairwise(tried))))


def sweep(ops, case, most):
    """At each border: the result is right, and has the same bits in every launch and replay."""
    trial_at, failures = case(ops), []
    for size in border_sizes(case, most, ops.gpu, ops.dtype):
        trial = trial_at(size)
        first = trial.run().clone()
        changed = [_count_changes(run, first) for run in (trial.run, ops.record(trial.run))]
        tolerance = trial.slack * _TOLERANCE[ops.dtype.name]
        error, eager, replayed = torch.stack([_error(first, trial.expected()), *changed]).tolist()
        if not error <= tolerance or eager or replayed:
            counts = f"{eager:.0f} launches and {replayed:.0f} replays of {LAUNCHES} differ"
            failures.append(f"at {size}: the error is {error:.3g} of {tolerance:.3g}; {counts}")
    assert not failures, "\n".join(failures)


def _error(actual, expected):
    """The worst error relative to its row's largest value, or twice the overall one if larger."""
    assert actual.shape == expected.shape
    if not expected.is_floating_point():
        return (actual != expected).sum().float()
    difference = actual.float() - expected
    worst = (difference.abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-9)).max()
    return worst.maximum(2 * difference.norm() / expected.norm().clamp(min=1e-9))


def _count_changes(run, first):
    changes = torch.zeros((), device=first.device)
    for launch in range(LAUNCHES):
        if HAS_GPU:
            _disturb(launch)
        result = run()
        changes += (result != first).any()
        result.fill_(torch.nan if result.is_floating_point() else -9)  # the next launch reuses it
    return changes


def _disturb(launch):
    """Keep the tensor cores or the memory busy from another stream, which shifts the timing."""
    stream, a, b = _disturbance()
    with torch.cuda.stream(stream):
        if launch % 2:
            torch.mm(a[:2048], a[:4096].T, out=b[:2048])
        else:
            b.copy_(a)


@cache
def _disturbance():
    a, b = torch.randn(2, 8192, 4096, device="cuda", dtype=torch.bfloat16)
    torch.cuda.synchronize()
    return torch.cuda.Stream(), a, b
