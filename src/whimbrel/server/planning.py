"""Reads several models without loading them, and divides the memory among them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import NamedTuple

from whimbrel.backends.reference import ReferenceBackend
from whimbrel.checkpoint.sentence_files import PIPELINE
from whimbrel.core.aliases import flag_of
from whimbrel.core.errors import SettingsError, WhimbrelError
from whimbrel.core.memory import MIB
from whimbrel.core.request import TEXT_ONLY, Limits
from whimbrel.core.settings import EngineSettings
from whimbrel.frontend.card import ModelCard
from whimbrel.frontend.processor import InputProcessor
from whimbrel.loader.device import memory_at_most, weight_dtype
from whimbrel.loader.estimate import estimate
from whimbrel.loader.footprint import OVERHEAD
from whimbrel.loader.support import check_config, open_model
from whimbrel.loader.tiers import open_disk

logger = logging.getLogger(__name__)

_FOR_ONE_MODEL = (
    *("revision", "tokenizer", "tokenizer_revision", "hf_overrides", "speculative", "tp"),
    *("lora_modules", "enable_lora", "allow_runtime_lora_updating"),
    *("allow_weight_updates", "enable_sleep_mode", "role"),
)
_SHARE = 0.8  # of the memory; the rest is for requests and for other programs
_PROCESS_BYTES = {False: 256 * MIB, True: 2048 * MIB}  # beside weights and caches, by `is_gpu`
_WANTED_TOKENS = 2**15  # of a cache, even if other models must then take turns with this one
_SPARE_TOKENS, _WANTED_REQUESTS = 256, 8  # for partial pages; for windows and recurrent states


class Plan(NamedTuple):
    """How one of several models is loaded."""

    model: str
    settings: EngineSettings  # whose cache is bounded
    card: ModelCard
    weights: int  # bytes
    memory: int  # bytes in all, with a full cache


class Budget(NamedTuple):
    """The bytes that loaded models may take together."""

    size: int
    is_gpu: bool


def check_flags(settings: EngineSettings, chat_template: str | None) -> None:
    """Refuse the flags that only have a meaning for one model."""
    given = [it.name for it in fields(settings) if getattr(settings, it.name) != it.default]
    for name in [*given, *["chat_template"] * bool(chat_template)]:
        if name in (*_FOR_ONE_MODEL, "chat_template"):
            raise SettingsError(f"{flag_of(name)} is for one MODEL: give that one its own server")


def find_budget(settings: EngineSettings, mib: int | None) -> Budget:
    """`mib`, or else a share of the host's free memory or of all that the GPU has."""
    memory = memory_at_most(settings)
    is_gpu = memory is None or memory.is_gpu
    if mib:
        return Budget(mib * MIB, is_gpu)
    if memory is None:
        raise SettingsError(
            f"the memory of device {settings.device} is unknown: give --model-memory"
        )
    share = (is_gpu and settings.gpu_memory_utilization) or _SHARE
    return Budget(int(memory.size * share), is_gpu)


def plan_models(models: Sequence[str], settings: EngineSettings, budget: Budget) -> list[Plan]:
    """Download and check each model. If all fit at once, their caches share what is left."""
    open_disk(settings)
    needs = []
    for model in models:
        with _naming(model):
            needs.append(_needs(model, replace(settings, gpu_memory_utilization=None), budget))
    spare = max(budget.size - sum(plan.memory for plan, _ in needs), 0)
    growing = [plan for plan, _ in needs if "completion" in plan.card.capabilities]
    plans = []
    for plan, cache in needs:
        is_given = settings.kv_cache_memory_bytes or settings.max_total_tokens
        more = spare // len(growing) if plan in growing and not is_given else 0
        own = replace(plan.settings, kv_cache_memory_bytes=cache + more)
        plans.append(plan._replace(settings=own, memory=plan.memory + more))
        sizes = plans[-1].memory // MIB, budget.size // MIB
        logger.info("%s: may take %d of %d MiB", plan.model, *sizes)
    return plans


def _needs(model: str, settings: EngineSettings, budget: Budget) -> tuple[Plan, int]:
    """A model's plan with the least cache that it should have, and the bytes of that cache."""
    checkpoint = open_model(model, settings)
    config = check_config(checkpoint.config, settings)
    if settings.max_model_len:  # a ceiling here, since an embedding model's limit is often short
        settings = replace(settings, max_model_len=min(settings.max_model_len, config.context))
    ops = ReferenceBackend(weight_dtype(settings, checkpoint))
    ops.moe.is_offloaded = settings.cpu_experts
    sizes = estimate(checkpoint, config, settings, ops)
    weights = int(OVERHEAD * sizes.weights)
    fixed = weights + _PROCESS_BYTES[budget.is_gpu]
    if not budget.is_gpu:
        fixed += settings.host_cache_size or 0
    if (room := budget.size - fixed) <= 0:
        raise SettingsError(
            f"it needs {fixed // MIB} MiB beside its cache, but the models have "
            f"{budget.size // MIB} MiB: raise --model-memory, or use --quantization"
        )
    tokens = settings.max_total_tokens or max(settings.max_model_len or 0, _WANTED_TOKENS)
    requests = max(settings.max_num_seqs or 0, _WANTED_REQUESTS)
    wanted = sizes.per_token * (tokens + _SPARE_TOKENS) + 2 * requests * sizes.per_request
    cache = min(settings.kv_cache_memory_bytes or wanted, room)
    has_tower = settings.max_images and "vision_config" in checkpoint.config
    expected = Limits(
        sizes.context,
        config.vocab_size,
        encoder_input_bytes=config.has_encoder,
        image_refusal="" if has_tower else TEXT_ONLY,
        generates=not config.pools,
        pools=PIPELINE in checkpoint.config,
    )
    card = ModelCard.of(checkpoint, InputProcessor(checkpoint, None, settings), expected)
    return Plan(model, settings, card, weights, fixed + cache), cache


@contextmanager
def _naming(model: str) -> Iterator[None]:
    try:
        yield
    except WhimbrelError as error:
        raise SettingsError(f"{model}: {error}") from error
