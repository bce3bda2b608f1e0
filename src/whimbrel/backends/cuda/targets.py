"""The kinds of GPU that kernels are chosen for, and running one kind's choices on another."""

import os
from typing import Any, NamedTuple

import torch

from whimbrel.core.errors import SettingsError


class Target(NamedTuple):
    """What decides a GPU's kernels and tiles. The fields are as in `Gpu`."""

    sm: int
    shared_memory: int


TARGETS = {
    "sm_80": Target(80, 163 * 1024),
    "sm_89": Target(89, 99 * 1024),
    "sm_90": Target(90, 227 * 1024),
    "sm_100": Target(100, 227 * 1024),
    "sm_120": Target(120, 99 * 1024),
    "gfx942": Target(0, 64 * 1024),
    "gfx950": Target(0, 160 * 1024),
}
_OLDEST, _HOPPER = 80, 90


def own_target(facts: Any) -> Target:
    """The target of a GPU, from PyTorch's properties of it."""
    if torch.version.hip:
        if (kind := facts.gcnArchName.partition(":")[0]) not in TARGETS:
            raise SettingsError(
                f"{facts.name} is {kind}, but Whimbrel has kernels for gfx942 and gfx950: "
                "use device torch:cuda"
            )
        return TARGETS[kind]
    if (sm := 10 * facts.major + facts.minor) < _OLDEST:
        raise SettingsError(f"{facts.name} is sm_{sm}, but Whimbrel needs sm_{_OLDEST} or newer")
    return Target(sm, facts.shared_memory_per_block_optin)


def force_target(name: str, own: Target) -> Target:
    """Prepare Triton to run the kernels and tiles of the target `name` on a GPU that is `own`."""
    if (target := TARGETS.get(name)) is None:
        raise SettingsError(
            f"WHIMBREL_GPU_TARGET must be one of {', '.join(TARGETS)}, not {name!r}"
        )
    # Past Hopper, kernels need nothing that Triton could not stand in for there.
    lacks_code = own.sm != _HOPPER if target.sm == _HOPPER else min(target.sm, _HOPPER) > own.sm
    if lacks_code or target.shared_memory > own.shared_memory:
        raise SettingsError(f"WHIMBREL_GPU_TARGET is {name}, whose kernels this GPU cannot run")
    if target.sm != _HOPPER:  # only Hopper's own kernels guard against the race in its `wgmma`
        os.environ["DISABLE_MMA_V3"] = "1"
    return target
