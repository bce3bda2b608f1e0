"""Sizes a model's room for LoRA adapters, and checks an adapter against the model."""

from collections.abc import Callable

import numpy as np

from whimbrel.checkpoint import Checkpoint, Source, open_adapter
from whimbrel.checkpoint.adapter import PeftAdapter
from whimbrel.core.adapters import AdapterLimits, AdapterWeights, LowRank
from whimbrel.core.settings import EngineSettings
from whimbrel.layers.adapters import Adapters
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Dense, Weight, take_rows

_USUAL_RANK = 16
_MAX_BYTES = 2**31  # an adapter goes to the engine in one message
_VOCABULARY = ("model.embed_tokens", "lm_head")
_COMPARED_ROWS = 4096  # at a time
_MERGE = "name the adapter as the model to have it merged"


def room_for_adapters(settings: EngineSettings) -> Adapters:
    if not settings.takes_adapters:
        return Adapters()
    paths, source = settings.adapter_paths.values(), Source.of(settings)
    ranks = (open_adapter(path, source).max_rank for path in paths)
    return Adapters(settings.max_loras, settings.max_lora_rank or max([_USUAL_RANK, *ranks]))


def fit_adapter(
    adapter: PeftAdapter, limits: AdapterLimits, open_base: Callable[[], Checkpoint]
) -> AdapterWeights:
    """Read an adapter, whose tensors have the model's names, or say why it does not fit."""
    if saved := adapter.config.modules_to_save:
        raise adapter.error(f"modules_to_save is {saved!r:.80}, which replaces weights: {_MERGE}")
    if adapter.max_rank > limits.max_rank:
        ranks = f"its rank is {adapter.max_rank}, but max_lora_rank is {limits.max_rank}"
        raise adapter.error(ranks)
    for name in adapter.whole:
        _check_copy(adapter, name, limits, open_base)
    modules, size = {}, 0
    for module, own in adapter.pairs.items():
        factors = adapter.factors(module, limits.shapes.get(module))
        if not all(factor.any() for factor in factors):  # as in a part that training never ran
            continue
        if module not in limits.shapes:
            raise adapter.error(
                f"{own:.200} is not among the layers that take an adapter for each request; "
                f"if the model has it, {_MERGE}"
            )
        down, up = (factor.astype(limits.dtype).tobytes() for factor in factors)
        modules[module] = LowRank(len(factors.down), down, up)
        if (size := size + len(down) + len(up)) > _MAX_BYTES:
            raise adapter.error(f"it has more than {_MAX_BYTES >> 30} GiB of weights: {_MERGE}")
    digest = adapter.digest()
    adapter.check_unchanged()
    return AdapterWeights(digest, modules)


def _check_copy(
    adapter: PeftAdapter, name: str, limits: AdapterLimits, open_base: Callable[[], Checkpoint]
) -> None:
    """Refuse a full tensor, except the copy that PEFT saves of an adapted embedding or head."""
    module, stored = name.removesuffix(".weight"), adapter.whole[name]
    if module in _VOCABULARY:
        copy, base = adapter.read(stored), open_base()
        if copy.shape == (shape := limits.shapes[_VOCABULARY[0]]):
            source = next(filter(base.has, (module, *_VOCABULARY)))
            if _is_rounding_of(base.matrix(source, *shape), copy):
                return
    raise adapter.error(f"tensor {stored:.200} replaces the model's own: {_MERGE}")


def _is_rounding_of(weight: Weight, values: Array) -> bool:
    """Whether every row of `weight` is that of `values`, but for its type or its quantisation."""
    tolerance = 0.01 if isinstance(weight, Dense) else 0.35
    for start in range(0, len(values), _COMPARED_ROWS):
        rows = slice(start, start + _COMPARED_ROWS)
        errors = np.linalg.norm(take_rows(weight, rows).dequantize() - values[rows], axis=1)
        if (errors > tolerance * np.linalg.norm(values[rows], axis=1) + 1e-4).any():
            return False
    return True
