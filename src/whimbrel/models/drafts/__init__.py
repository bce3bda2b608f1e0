"""Draft models for speculative decoding: MTP layers, heads of two kinds, and smaller models."""

import json
from collections.abc import Callable
from dataclasses import replace

from whimbrel.checkpoint import Checkpoint, Source, open_checkpoint, open_config
from whimbrel.checkpoint.folder import FolderCheckpoint
from whimbrel.core.errors import CheckpointError
from whimbrel.core.settings import LoadFormat
from whimbrel.distributed.ranks import Ranks
from whimbrel.layers.checks import checked_loading
from whimbrel.layers.journal import Journal
from whimbrel.layers.scope import Scope
from whimbrel.models import find_model, read_config
from whimbrel.models.base import ModelConfig
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.drafts import dflash, eagle
from whimbrel.models.drafts.base import Draft, SmallerModel
from whimbrel.models.drafts.head import HeadConfig
from whimbrel.models.drafts.mtp import load_mtp

__all__ = ["Draft", "check_draft", "load_draft"]


def check_draft(name: str, source: Source) -> tuple[Checkpoint, Callable[[Scope], object]]:
    """Refuse a draft checkpoint by its config, which is all that is downloaded.

    `source` is the model's. Returns the draft's shapes, and a function that sizes it by building.
    """
    try:
        checkpoint = open_config(name, source.for_another())
        config = _read_config(checkpoint)
        checkpoint.check_format()
    except CheckpointError as error:
        raise CheckpointError(f"the draft {name}: {error}") from error
    checkpoint.rename(config.tensor_name)
    return checkpoint, config.build_least if isinstance(config, HeadConfig) else config.build


def _read_config(checkpoint: Checkpoint) -> ModelConfig:
    if dflash.recognize(checkpoint):
        return dflash.DFlashConfig.of(checkpoint.config)
    if isinstance(checkpoint, FolderCheckpoint) and eagle.may_be_head(checkpoint.config):
        return eagle.EagleConfig.of(checkpoint.config)
    if find_model(checkpoint.config).has_encoder:
        raise CheckpointError("a model with an encoder cannot draft")
    return read_config(checkpoint.config)


def load_draft(name: str, load_format: LoadFormat, config: ModelConfig, scope: Scope) -> Draft:
    """Load the draft `name` (`mtp`, or a checkpoint) for the target with `config` and `scope`."""
    if name == "mtp":
        return load_mtp(config, scope)
    source = scope.checkpoint.source.for_another()
    checkpoint = open_checkpoint(name, load_format, _read_config, is_draft=True, source=source)
    try:
        # It is small, so every rank runs all of it.
        own = replace(scope, checkpoint=checkpoint, kv_cache_dtype="auto", ranks=Ranks())
        own = replace(own, journal=Journal())  # since its modules have the names of the model's
        with checked_loading(checkpoint, scope.ranks.world):
            if head := dflash.recognize(checkpoint) or eagle.recognize(checkpoint):
                if not isinstance(config, DecoderConfig):
                    raise CheckpointError("this model's residual streams fit no such head")
                return head(config, own.for_draft_head())
            return _load_smaller(config, scope.checkpoint, own)
    except CheckpointError as error:
        raise CheckpointError(f"the draft {name}: {error}") from error


def _load_smaller(target: ModelConfig, target_checkpoint: Checkpoint, scope: Scope) -> Draft:
    """Load a whole model as a draft, after checking that its token ids are the target's."""
    config = _read_config(scope.checkpoint)
    if config.rope_switch != target.rope_switch:
        raise CheckpointError("it must have LongRoPE if the model has, from the same length on")
    texts = target_checkpoint.tokenizer_json(), scope.checkpoint.tokenizer_json()
    if config.vocab_size != target.vocab_size and not all(texts):  # else only padding differs
        raise CheckpointError(f"its vocab_size is {config.vocab_size}, not {target.vocab_size}")
    if texts[0] and texts[1] and texts[0] != texts[1]:
        first, second = (json.loads(str(text))["model"]["vocab"] for text in texts)
        if first != second:
            raise CheckpointError("its tokenizer gives other ids than the model's")
    scope.checkpoint.rename(config.tensor_name)
    return SmallerModel(config.build(scope), min(config.vocab_size, target.vocab_size))
