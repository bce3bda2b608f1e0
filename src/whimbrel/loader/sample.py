"""The fixed sample that int4 is calibrated on, and its one pass through a model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.cache import RESERVED_PAGE
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.scope import Scope
from whimbrel.models import Model
from whimbrel.models.base import ModelConfig
from whimbrel.models.pooling.base import PoolingModel
from whimbrel.ops.batch import Batch, DpMetadata, GroupPages
from whimbrel.ops.tensor import Array, Tensor

TEXT = Path(__file__).with_name("sample.txt")  # prose, chat, code and sums, in several languages
_TOKENS = 1024
_LONGEST = 512  # tokens in one sequence
_FEWEST_DISTINCT = 64  # tokens; with fewer, most of the text has become the unknown token


def sample_shape(config: ModelConfig) -> tuple[int, int]:
    """The sample's sequences and their length. No flag changes it, as the weights depend on it."""
    length = min(_LONGEST, config.context, config.rope_switch or _LONGEST)
    return _TOKENS // length, length


def sample_tokens(checkpoint: Checkpoint, config: ModelConfig) -> Array:
    """Return the sample as int32 `[sequences, length]`.

    It is random for a model whose tokenizer is missing, or cannot write the text.
    """
    import tokenizers

    lead, ids = list[int](), list[int]()
    if description := checkpoint.tokenizer_json():
        try:
            tokenizer = tokenizers.Tokenizer.from_str(description)
        except Exception as error:  # the package raises nothing narrower
            raise CheckpointError(f"the tokenizer cannot be read: {error}") from error
        lead = tokenizer.encode("").ids[:1]  # a BOS, if the model expects one
        ids = tokenizer.encode(TEXT.read_text("utf-8"), add_special_tokens=False).ids
    if len(set(ids)) < _FEWEST_DISTINCT:
        ids = np.random.PCG64(0).random_raw(_TOKENS).tolist()
    tokens = np.resize(np.array(ids, np.uint64), sample_shape(config))
    tokens[:, : len(lead)] = lead
    return (tokens % np.uint64(config.vocab_size)).astype(np.int32)


def run_sample(model: Model, scope: Scope, tokens: Array) -> None:
    """Run `tokens` `[sequences, length]` as prompts, on caches of their own. All ranks do."""
    ops, (count, length) = scope.ops, tokens.shape
    batch = _batch(scope, tokens)
    kept = [cache.storage for cache in scope.caches]
    try:
        for cache in scope.caches:
            if cache.spec.kind == "state":
                shape = 1 + count, 1, cache.spec.page_elements(ops.page_size)
                cache.storage = ops.zeros(shape, np.float32)
            else:
                cache.storage = ops.attention.allocate_cache(cache.spec, 1 + len(batch.pages))
        scope.tables.reach(length)
        if isinstance(model, PoolingModel):
            model.states(batch, ops.zeros((tokens.size,), np.int32))
        else:
            model(batch)
    finally:
        for cache, storage in zip(scope.caches, kept, strict=True):
            cache.storage = storage


def _batch(scope: Scope, tokens: Array) -> Batch:
    def upload(column: Array) -> Tensor:
        return scope.ops.upload(np.ravel(column).astype(np.int32))

    (count, length), size, first = tokens.shape, scope.ops.page_size, RESERVED_PAGE + 1
    each, starts = -(-length // size), np.arange(count + 1)
    sequences, positions = np.indices(tokens.shape)
    slots = (first + sequences * each) * size + positions
    paged = GroupPages(*map(upload, (slots, starts * each, first + np.arange(count * each))))
    states = GroupPages(*map(upload, (first + sequences, starts, first + starts[:-1])))
    batch = Batch(
        tokens=upload(tokens),
        positions=upload(positions),
        slots=paged.slots,
        query_starts=upload(starts * length),
        key_lengths=upload(np.full(count, length)),
        page_starts=paged.page_starts,
        pages=paged.pages,
        output_rows=None,
        decodes=count if length == 1 else 0,
        max_queries=length,
        max_keys=length,
        spans=((0, length),) * count,
        groups={"full": paged, "window": paged, "state": states},
    )
    if (replicas := scope.ranks.replicas) > 1:
        return replace(batch, dp_metadata=DpMetadata((tokens.size,) * replicas, recorded=False))
    return batch
