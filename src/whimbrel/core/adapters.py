"""LoRA adapters, as users name them and as the engine gets them."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass

from whimbrel.core.errors import SettingsError


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter to answer with: a folder, or a Hugging Face name. The fields are vLLM's.

    Only `lora_path` tells adapters apart, and its files are read again whenever they have changed.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    load_inplace: bool = False


@dataclass(frozen=True)
class LowRank:
    """What an adapter adds to a matrix `[rows, columns]`: `upᵀ · down`, in the engine's type."""

    rank: int
    down: bytes  # [rank, columns]
    up: bytes  # [rank, rows]


@dataclass(frozen=True, eq=False, repr=False)
class AdapterWeights:
    """An adapter that has been checked against the model."""

    digest: bytes  # of its files
    modules: dict[str, LowRank]


@dataclass(frozen=True)
class AdapterLimits:
    """What an adapter must fit."""

    shapes: dict[str, tuple[int, int]]  # of the modules that can have one
    max_rank: int
    dtype: str


def named_adapters(entries: Iterable[object]) -> dict[str, str]:
    """Map names to paths, given `NAME=PATH`, or objects or JSON with `name` and `path`."""
    paths: dict[str, str] = {}
    for entry in entries:
        match _decoded(entry):
            case {"name": str(name), "path": str(path)} if name and path:
                if name in paths:
                    raise SettingsError(f"lora_modules has two adapters named {name!r:.80}")
                paths[name] = path
            case _:
                forms = 'NAME=PATH or {"name": NAME, "path": PATH}'
                raise SettingsError(f"lora_modules takes {forms}, not {entry!r:.80}")
    return paths


def _decoded(entry: object) -> object:
    if not isinstance(entry, str):
        return entry
    try:
        return json.loads(entry)
    except ValueError:
        name, _, path = entry.partition("=")
        return {"name": name, "path": path}
