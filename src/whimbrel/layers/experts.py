"""A mixture of experts: a router chooses a few gated MLPs for each token."""

from whimbrel.core.errors import SettingsError
from whimbrel.distributed.ranks import Rows
from whimbrel.layers.expert_stacks import ExpertShape, load_stacks
from whimbrel.layers.linear import MlpShare
from whimbrel.layers.scope import Scope
from whimbrel.ops.batch import Batch
from whimbrel.ops.moe import Routing
from whimbrel.ops.tensor import Tensor


class Experts:
    """`shared` is where the shared expert is stored, and its width."""

    def __init__(
        self,
        scope: Scope,
        router: Scope,
        shape: ExpertShape,
        shared: tuple[Scope, int] | None = None,
    ) -> None:
        self._ops, self._shape, self._ranks, self._shared = scope.ops, shape, scope.ranks, None
        owner, place = scope.ranks.expert_places
        if shape.count % owner.size:
            raise SettingsError(f"ep is {owner.size}, which does not divide {shape.count} experts")
        if shared and shared[1]:
            sizes = shape.hidden, shared[1], shape.activation
            self._shared = MlpShare(shared[0], *sizes, scope.ranks.experts.place)
        # `--quantization` spares the router: it is tiny, and its errors swap whole experts.
        self._router = scope.ops.linear.pack([router.matrix(shape.count, shape.hidden)])
        self._owned = owner.span(shape.count)
        share = range(shape.count)[self._owned], scope.inner_span(shape.inner, place)
        self._gate_up, self._down = load_stacks(scope, shape, *share)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """`[tokens, hidden]` → the same."""
        logits = self._ops.linear.logits(x, self._router)
        route = self._ops.moe.route(logits, self._shape.routing, batch.tokens)
        rows = Rows(x, *route, self._shape.count)
        return self._ranks.experts(rows, batch, self._compute, self._shared)

    def _compute(self, rows: Rows, shared: Tensor | None) -> Tensor:
        ops, shape, (x, weights, ids, _) = self._ops, self._shape, rows
        if self._ranks.expert_groups > 1:
            ids = self._ranks.world.within(ids, self._owned)
        if shape.weighs_inputs:
            x = ops.tensor.scale_rows(x, weights)
            weights, _ = ops.moe.route(weights, Routing(1, normalize=True))  # all ones
        stacks = self._gate_up, self._down
        return ops.moe.experts(x, *stacks, weights, ids, shape.activation, shared)
