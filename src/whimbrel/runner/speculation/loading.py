"""Loads the draft that the flags name, and chooses the shape of its trees."""

from dataclasses import dataclass, replace
from functools import partial

from whimbrel.core.cache import CacheSpec
from whimbrel.core.settings import EngineSettings
from whimbrel.layers.journal import Role
from whimbrel.layers.scope import Cache, Scope
from whimbrel.models import Model
from whimbrel.models.base import ModelConfig
from whimbrel.models.drafts import Draft, load_draft
from whimbrel.models.drafts.dflash import DFlash
from whimbrel.ops.attention import MASK_BITS
from whimbrel.ops.speculation import TreeShape
from whimbrel.runner.speculation.neural import FeatureKeeper

_NGRAM, _CHAIN, _TREE = TreeShape(7, 1, 8), TreeShape(4, 1, 5), TreeShape(5, 4, 8)


@dataclass(frozen=True)
class Speculation:
    """A loaded model with its draft, before their caches are allocated."""

    model: Model  # as the runner should call it
    shape: TreeShape
    caches: list[Cache]  # that verification writes
    draft: Draft | None = None
    features: Cache | None = None
    draft_has_state: bool = False
    takes_snapshots: bool = False  # of recurrent state, so that no run may pass a page border


def load_speculation(settings: EngineSettings, config: ModelConfig, scope: Scope) -> Speculation:
    """Load the draft and then the model, so that no refusal waits for the model's weights."""
    assert settings.speculative
    draft = None
    if settings.speculative != "ngram":
        # A draft keeps its windows' old pages, since it may catch up from far back.
        own = replace(scope.without_adapters(), frees_windows=False)
        load = partial(load_draft, settings.speculative, settings.load_format, config)
        role: Role = "own draft" if settings.speculative == "mtp" else "other draft"
        draft = scope.journal.build(load, own, role)
    draft_has_state, first = _has_state(scope), len(scope.caches)
    _checked_shape(settings, draft, scope)

    model = scope.journal.build(config.build, scope)
    caches = scope.caches[first:]
    shape = _checked_shape(settings, draft, scope)  # now with the model's caches
    if draft:
        draft.target = model
    takes_snapshots = settings.prefix_cache and _has_state(scope)
    if not (draft and draft.width):
        return Speculation(model, shape, caches, draft, None, draft_has_state, takes_snapshots)
    assert not draft_has_state, "a head that reads features has no recurrent layer"
    features = scope.declare_cache(CacheSpec((draft.width,), scope.ops.activation_dtype.name))
    keeper = FeatureKeeper(model, draft, scope.ops, features)
    return Speculation(keeper, shape, [*caches, features], draft, features, False, takes_snapshots)


def _has_state(scope: Scope) -> bool:
    return any(cache.spec.kind == "state" for cache in scope.caches)


def _checked_shape(settings: EngineSettings, draft: Draft | None, scope: Scope) -> TreeShape:
    """The tree to draft, or a refusal if the caches declared so far cannot hold it."""
    shape = _shape(settings, _usual_shape(settings, draft, scope))
    replace(
        settings,
        speculative_steps=shape.steps,
        speculative_topk=shape.topk,
        speculative_tokens=shape.nodes,
    ).check_combinations(
        compresses_cache=any(cache.spec.tokens_per_entry > 1 for cache in scope.caches),
        has_state=_has_state(scope),
    )
    return shape


def _usual_shape(settings: EngineSettings, draft: Draft | None, scope: Scope) -> TreeShape:
    if draft is None:
        return _NGRAM
    if isinstance(draft, DFlash):  # a whole block is too deep for a tree
        deepest = _TREE.steps if (settings.speculative_topk or 1) > 1 else MASK_BITS
        return _CHAIN._replace(steps=min(draft.steps, deepest))
    rows_are_cheap = draft.width and scope.ops.free_rows >= 4 * _TREE.nodes
    topk = settings.speculative_topk or (
        _TREE.topk if rows_are_cheap and not (_has_state(scope) or settings.deterministic) else 1
    )
    usual = _TREE if topk > 1 else _CHAIN
    return usual._replace(steps=draft.steps or usual.steps)


def _shape(settings: EngineSettings, usual: TreeShape) -> TreeShape:
    """The tree that the flags give, with what they leave open taken from `usual`."""
    topk, nodes = settings.speculative_topk or usual.topk, settings.speculative_tokens
    steps = settings.speculative_steps or (
        max(nodes - 1, 1) if nodes and topk == 1 else usual.steps
    )
    every = 1 + TreeShape(steps, topk, 0).draft_tokens
    return TreeShape(steps, topk, nodes or (every if topk == 1 else min(_TREE.nodes, every)))
