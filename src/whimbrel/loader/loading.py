"""Loads a checkpoint, allocates its caches, and builds a runner that is ready for a step."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from whimbrel.checkpoint import Checkpoint
from whimbrel.checkpoint.sentence_files import PIPELINE
from whimbrel.core.request import Limits
from whimbrel.core.settings import Capacity, EngineSettings
from whimbrel.distributed.ranks import Ranks
from whimbrel.layers.checks import checked_loading
from whimbrel.layers.scope import Scope
from whimbrel.loader.adapters import room_for_adapters
from whimbrel.loader.device import withheld_memory
from whimbrel.loader.estimate import draft_bytes
from whimbrel.loader.footprint import check_fit
from whimbrel.loader.rounding import Rounding
from whimbrel.loader.sizing import allocate_caches, wanted_capacity, with_whole_prompts
from whimbrel.loader.tiers import Tiers, open_disk, open_peer, open_tiers
from whimbrel.loader.vision import VisionLoader
from whimbrel.models import read_config
from whimbrel.models.pooling.base import PoolingModel
from whimbrel.ops.backend import Backend
from whimbrel.runner import Runner
from whimbrel.runner.pooling import PoolingRunner
from whimbrel.runner.speculation import Speculator, load_speculation

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """The parts of an engine that depend on the model."""

    runner: Runner
    speculator: Speculator | None
    limits: Limits
    scope: Scope
    rounding: Rounding
    tiers: Tiers | None


def load(checkpoint: Checkpoint, settings: EngineSettings, ops: Backend, ranks: Ranks) -> Loaded:
    started = time.perf_counter()
    config, disk, peer = read_config(checkpoint.config), open_disk(settings), open_peer(settings)
    wanted = wanted_capacity(settings, ops, config.context)
    if wanted.context > config.rope_switch:
        wanted = replace(wanted, rope_switch=config.rope_switch)
    if config.whole_prompts:
        wanted = with_whole_prompts(wanted, settings, ops)
    checkpoint.rename(config.tensor_name)
    images = VisionLoader(checkpoint, config, settings, wanted)
    rounding = Rounding(ops, config, settings)
    positions = max(wanted.context + wanted.rope_switch, rounding.positions)

    scope = Scope(
        ops,
        checkpoint,
        settings.quantization,
        positions=positions + images.spare_positions,
        kv_cache_dtype=settings.kv_cache_dtype,
        indexer_dtype=settings.indexer_dtype,
        ranks=ranks,
        adapters=room_for_adapters(settings),
    )
    speculation, withheld = None, withheld_memory(settings, ops)
    with checked_loading(checkpoint, ranks.world):
        check_fit(config.build, scope, draft_bytes(settings, ops))
        if settings.speculative:
            speculation = load_speculation(settings, config, scope)
        model = speculation.model if speculation else scope.journal.build(config.build, scope)
        rounding.finish(scope)
        images.load(scope)
    wanted, withheld = replace(wanted, images=images.capacity), withheld + images.working_bytes
    form = settings.quantization or ops.dtype.name
    if checkpoint.is_quantized:
        form = f"as stored, with floats in {form}"
    seconds = time.perf_counter() - started
    logger.info("weights: loaded in %.2f s (%s, %s)", seconds, form, ops.description)

    new_runner: Callable[[Capacity], Runner]
    new_runner = partial(Runner, model, scope, vocab_size=config.vocab_size, vision=images.vision)
    if settings.logprobs_mode == "processed_logprobs":
        new_runner = partial(new_runner, processed_logprobs=True)
    if isinstance(model, PoolingModel):
        new_runner = partial(PoolingRunner, model, scope)
    tail = speculation.shape.tail if speculation else 0
    capacity = allocate_caches(settings, scope, wanted, tail, new_runner, withheld)
    runner = new_runner(capacity)
    adaptive = settings.speculative_adaptive
    speculator = Speculator(speculation, runner, adaptive=adaptive) if speculation else None
    snapshots = settings.prefix_cache and "state" in runner.page_tables
    limits = Limits(capacity.context, config.vocab_size, model.encoder_input_bytes, snapshots)
    limits = replace(limits, generates=not config.pools, pools=PIPELINE in checkpoint.config)
    limits = replace(limits, adapters=scope.adapters.limits(ops), on_gpu=ops.name == "cuda")
    own_caches = speculation.caches if speculation else scope.caches
    tiers = open_tiers(settings, scope, capacity, own_caches, disk, peer, rounding.sample)
    limits = replace(limits, image_refusal=images.refusal)
    return Loaded(runner, speculator, limits, scope, rounding, tiers)
