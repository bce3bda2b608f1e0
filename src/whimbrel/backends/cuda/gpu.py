"""One GPU: what kernels need to know of it, and the one way to launch them."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import torch

from whimbrel.backends.cuda.targets import Target, force_target, own_target
from whimbrel.core.errors import SettingsError

Feature = Literal[
    "pdl",  # programmatic dependent launch: a kernel may start before the last one ends
    "wgmma",  # Hopper's asynchronous matrix instructions, and the TMA copies that feed them
    "large_shared_memory",  # about 227 KiB for a block, twice that of a desktop's GPU
    "block_scaled",  # the matrix instructions of desktop Blackwell, which take MX scales
    "cublas_row_scales",  # cuBLAS multiplies FP8 with a scale for each row of both operands
    "deterministic",
]

_COUNTERS = 4096
_MOST_LAUNCH_KEYS = 4096  # they hold sizes, so each new size of step adds some


@dataclass(frozen=True)
class Gpu:
    """The properties of one GPU, and its launcher for Triton kernels."""

    name: str
    device: torch.device
    sm: int  # the compute capability, as in sm_90; 0 rules out PTX, as on AMD's GPUs
    processors: int
    memory: int  # bytes
    shared_memory: int  # the bytes that one block may use
    deterministic: bool = False  # whether a row's bits must not depend on the other rows
    bandwidth: int = 0  # of memory as it is rated, in bytes a second; known from sm_90 on
    cuda: tuple[int, ...] = ()  # the version that PyTorch was built with

    @classmethod
    def current(cls, index: int | None = None) -> Self:
        """Describe PyTorch's current GPU, or first make GPU `index` the current one."""
        if not torch.cuda.is_available():
            raise SettingsError(
                f"PyTorch {torch.__version__} finds no GPU: "
                'check the driver, and install "whimbrel[cuda]"'
            )
        if index is not None:
            torch.cuda.set_device(index)
        device = torch.device("cuda", torch.cuda.current_device())
        facts: Any = torch.cuda.get_device_properties(device)
        name, (sm, shared) = facts.name, own_target(facts)
        if forced := os.environ.get("WHIMBREL_GPU_TARGET"):
            name, (sm, shared) = f"{name} as {forced}", force_target(forced, Target(sm, shared))
        sizes = facts.multi_processor_count, facts.total_memory, shared
        # The clock is in kHz, and each of its cycles moves two bits on each line.
        bandwidth = 2000 * facts.memory_clock_rate * facts.memory_bus_width // 8 if sm >= 90 else 0
        cuda = tuple(map(int, torch.version.cuda.split("."))) if torch.version.cuda else ()
        return cls(name, device, sm, *sizes, bandwidth=bandwidth, cuda=cuda)

    @cached_property
    def features(self) -> frozenset[str]:
        has: dict[Feature, bool] = {
            "pdl": self.sm >= 90,
            "wgmma": self.sm == 90,
            "large_shared_memory": self.shared_memory > 200 * 1024,
            "block_scaled": self.sm // 10 == 12,
            "cublas_row_scales": self.sm == 90 and self.cuda >= (12, 9),
            "deterministic": self.deterministic,
        }
        return frozenset(feature for feature in has if has[feature])

    @cached_property
    def counters(self) -> torch.Tensor:
        """Int32 zeros for split-K kernels to count finished blocks in. They must reset them."""
        return torch.zeros(_COUNTERS, dtype=torch.int32, device=self.device)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """Run a Triton kernel, which must wait for its inputs as `kernels.pdl` says.

        `arguments` are all of its parameters but the last, which is `SM`.
        """
        if 0 in grid:
            return
        key = launch_key(kernel, arguments, options)
        if compiled := self._compiled.get(key):
            compiled[*grid, 1, 1](*arguments, self.sm)
            return
        if "pdl" in self.features:
            options["launch_pdl"] = True
        # The compiler may fuse a multiplication and an addition in one tile but not in another.
        options.setdefault("enable_fp_fusion", not self.deterministic)
        compiled = self._run(kernel, grid, *arguments, SM=self.sm, **options)
        if len(self._compiled) >= _MOST_LAUNCH_KEYS:
            self._compiled.clear()
        if self.sm:  # AMD's kernels are also specialised by the size of a tensor's storage
            self._compiled[key] = compiled

    @cached_property
    def _compiled(self) -> dict[Hashable, Any]:
        """The kernels of recent launches. Layers repeat those, and Triton's look-up is slow."""
        return {}

    def _run(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Any:
        """Launch through Triton's look-up. The result is the compiled kernel, or `None`."""
        return kernel.run(*arguments, grid=grid, warmup=False, **options)


def launch_key(kernel: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Hashable:
    """All that Triton could specialise a launch for on an NVIDIA GPU. It holds no tensor."""
    return kernel.fn, *options.items(), _traits(arguments)


def _traits(values: Sequence[Any]) -> tuple[Hashable, ...]:
    traits: list[Hashable] = [*map(type, values)]  # since 1, 1.0 and True are equal
    for value in values:
        if isinstance(value, torch.Tensor):
            value = value.dtype, value.data_ptr() % 16
        elif isinstance(value, tuple):
            value = _traits(value)
        elif hasattr(value, "block_shape"):  # a TMA descriptor, whose class is slow to import
            value = value.base.dtype, value.layout, *value.block_shape
        traits.append(value)
    return tuple(traits)


def blocks(count: int, size: int) -> int:
    """The number of blocks of `size` that cover `count`."""
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
