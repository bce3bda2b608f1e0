"""Which instruction set the kernels use."""

import os

from whimbrel import _native
from whimbrel.core.errors import SettingsError

ISAS = ("portable", "neon", "avx2", "avx_vnni", "avx512_vnni", "amx")


def instruction_sets() -> list[str]:
    """The instruction sets that this machine can run, slowest first."""
    return _native.isas()


def instruction_set() -> str:
    """The fastest instruction set that this machine has and `WHIMBREL_ISA` allows."""
    cap = os.environ.get("WHIMBREL_ISA") or ISAS[-1]
    if cap not in ISAS:
        raise SettingsError(f"WHIMBREL_ISA must be one of {', '.join(ISAS)}, not {cap!r}")
    return [isa for isa in instruction_sets() if ISAS.index(isa) <= ISAS.index(cap)][-1]
