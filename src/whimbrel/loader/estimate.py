"""Estimates the memory that a model needs, from its config alone."""

import os
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from whimbrel.backends.reference import ReferenceBackend
from whimbrel.checkpoint import Checkpoint, Source
from whimbrel.core.cache import CacheSpec
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.ranks import Group, Place, Ranks, Transport
from whimbrel.layers.scope import Cache, Scope
from whimbrel.loader.device import memory_at_most, weight_dtype
from whimbrel.loader.footprint import check_within, least_bytes
from whimbrel.loader.sizing import wanted_capacity
from whimbrel.loader.vision import tower_bytes
from whimbrel.models.base import ModelConfig
from whimbrel.ops.backend import Backend


class Estimate(NamedTuple):
    """The memory that one rank needs, in bytes."""

    weights: int  # without the scales of quantised ones
    per_token: int  # of the caches that grow with a request
    per_request: int  # of those that do not: windows, recurrent state and an encoder's output
    context: int  # the tokens in the longest request


def estimate(
    checkpoint: Checkpoint, config: ModelConfig, settings: EngineSettings, ops: Backend
) -> Estimate:
    """Build rank 0's share of the model without values, which also refuses what loading would."""
    context = wanted_capacity(settings, ops, config.context).context
    caches: list[Cache] = []

    def build(scope: Scope) -> None:
        scope = replace(
            scope,
            kv_cache_dtype=settings.kv_cache_dtype,
            indexer_dtype=settings.indexer_dtype,
            caches=caches,
        )
        if settings.speculative == "mtp":
            from whimbrel.models.drafts import load_draft  # which imports several families

            load_draft("mtp", settings.load_format, config, scope)
        config.build(scope)

    checkpoint.rename(config.tensor_name)
    scope = Scope(ops, checkpoint, settings.quantization, 1, ranks=_first_rank(settings))
    weights = least_bytes(build, scope, on_gpu=ops.name == "cuda")
    weights += tower_bytes(scope, config, settings)

    def page_bytes(spec: CacheSpec) -> int:
        return spec.page_elements(ops.page_size) * np.dtype(spec.dtype).itemsize

    def pages(spec: CacheSpec) -> int:
        tokens = min(spec.length, context) if spec.kind == "window" else spec.length
        return 1 if spec.kind == "state" else -(-tokens // ops.page_size)

    specs = [cache.spec for cache in caches]
    per_page = sum(page_bytes(spec) for spec in specs if spec.kind == "full")
    per_request = sum(pages(spec) * page_bytes(spec) for spec in specs if spec.kind != "full")
    return Estimate(weights, per_page // ops.page_size, per_request, context)


def check_room(checkpoint: Checkpoint, config: ModelConfig, settings: EngineSettings) -> None:
    """Refuse a model that is sure not to fit, by its shapes and without opening a back end."""
    if (memory := memory_at_most(settings)) is None:
        return
    ops = ReferenceBackend(weight_dtype(settings, checkpoint))
    ops.moe.is_offloaded = settings.cpu_experts
    ops.draft_head_quantization = "int8" if memory.is_gpu else None
    neighbours = 1 if memory.is_gpu else int(os.environ.get("LOCAL_WORLD_SIZE", settings.tp))
    checkpoint.rename(config.tensor_name)
    scope = Scope(ops, checkpoint, settings.quantization, 1, ranks=_first_rank(settings))
    own = memory._replace(size=memory.size // neighbours)
    check_within(own, config.build, scope, draft_bytes(settings, ops))


def draft_bytes(settings: EngineSettings, ops: Backend) -> int:
    """The least memory of a draft that has a checkpoint of its own, from its config."""
    if settings.speculative in (None, "ngram", "mtp"):
        return 0
    from whimbrel.models.drafts import check_draft

    draft, build = check_draft(str(settings.speculative), Source.of(settings))
    return least_bytes(build, Scope(ops, draft, settings.quantization, 1))


def _first_rank(settings: EngineSettings) -> Ranks:
    """Rank 0's place in each group, with no connection to the other ranks."""
    world, replica = Group(), Group()
    world.place, replica.place = Place(0, settings.tp), Place(0, settings.tp // settings.dp)
    return Ranks(world, replica, Transport(world), Transport(world), settings.ep)
