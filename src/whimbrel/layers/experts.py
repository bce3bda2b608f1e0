"""A mixture of experts: a router chooses a few MLPs for each token."""

from dataclasses import dataclass, replace

from whimbrel.core.errors import SettingsError
from whimbrel.distributed.ranks import Rows
from whimbrel.layers.expert_stacks import StackShape, load_stacks
from whimbrel.layers.linear import Gemm, Linear, MlpShape, MlpShard
from whimbrel.layers.scope import Scope
from whimbrel.ops.batch import Batch
from whimbrel.ops.moe import Routing
from whimbrel.ops.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class ExpertShape(StackShape):
    """The sizes and options of a mixture of experts, and the names of its modules."""

    routing: Routing
    correction_bias: bool = False  # whether the router stores a bias for ranking the experts
    weighs_inputs: bool = False  # whether the routing weight scales the input, not the output
    latent: int | None = None  # the width of the routed experts' inputs, if that is not `hidden`
    shared_inner: int = 0  # the width of an expert that every token uses; 0 if there is none
    names: tuple[str, ...] = ("mlp",)  # what checkpoints call its module in a layer, if it has one
    router_names: tuple[str, ...] = ("gate",)  # and the router in that module
    shared_name: str = "mlp.shared_experts"  # the shared expert's path in a layer
    shared_gate_name: str | None = None  # and that of a sigmoid gate on its output, if it has one

    def check(self) -> None:
        if not self.routing.top_k:
            raise ValueError("num_experts_per_tok is 0")
        if self.routing.top_k > self.num_experts:
            raise ValueError(f"num_experts_per_tok is more than the {self.num_experts} experts")
        groups, kept = self.routing.groups, self.routing.kept_groups
        if (
            self.num_experts % groups
            or not self.routing.top_k <= kept * self.num_experts // groups <= self.num_experts
        ):
            raise ValueError(f"n_group and topk_group do not fit the {self.num_experts} experts")
        if self.weighs_inputs and self.routing.top_k != 1:
            raise ValueError("num_experts_per_tok other than 1 is not supported in this family")

    def build(self, layer: Scope) -> "Experts":
        return LatentExperts(layer, self) if self.latent else Experts(layer, self)

    @property
    def shared(self) -> MlpShape:
        """The shared expert."""
        return MlpShape(
            hidden=self.hidden,
            inner=self.shared_inner,
            activation=self.activation,
            name=self.shared_name,
        )


class SharedExpert:
    """One rank's shard of the expert that every token uses: `[tokens, hidden]` → the same."""

    def __init__(self, layer: Scope, shape: ExpertShape) -> None:
        self._ops, self._gate = layer.ops, None
        self._mlp = MlpShard(layer / shape.shared_name, shape.shared, layer.ranks.experts.place)
        if name := shape.shared_gate_name:
            self._gate = Gemm(layer, [(layer / name).matrix(1, shape.hidden)], None)

    def __call__(self, x: Tensor) -> Tensor:
        if self._gate is None:
            return self._mlp(x)
        # The gate is a router with one expert to choose from.
        logits = self._gate.logits(x)
        weights, _ = self._ops.moe.route(logits, Routing(1, normalize=False, scoring="sigmoid"))
        return self._ops.tensor.scale_rows(self._mlp(x), weights)


class Experts:
    """A mixture of experts. `--ep` divides the experts among ranks; `--tp` shards their width."""

    def __init__(self, layer: Scope, shape: ExpertShape) -> None:
        modules = [layer / name for name in shape.names] or [layer]
        scope = next((m for m in modules if m.find(*shape.router_names).is_stored), modules[0])
        router = scope.find(*shape.router_names)
        self._ops, self._shape, self._ranks = scope.ops, shape, scope.ranks
        self._routing = shape.routing
        if shape.correction_bias:
            bias = (router / "e_score_correction_bias").array(shape.num_experts)
            self._routing = replace(shape.routing, bias=scope.ops.upload(bias))
        owner, place = scope.ranks.expert_places
        if shape.num_experts % owner.size:
            raise SettingsError(
                f"ep is {owner.size}, which does not divide {shape.num_experts} experts"
            )
        self._shared = SharedExpert(layer, shape) if shape.shared_inner else None
        # `--quantization` spares the router: it is tiny, and its errors swap whole experts.
        self._router = Gemm(scope, [router.matrix(shape.num_experts, shape.hidden)], None)
        self._owned = owner.span(shape.num_experts)
        share = range(shape.num_experts)[self._owned], scope.inner_span(shape.inner, place)
        routed = replace(shape, hidden=shape.latent or shape.hidden)
        self._gate_up, self._down = load_stacks(scope, routed, *share)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Route each token, and sum its experts' outputs: `[tokens, hidden]` → the same."""
        return self._ranks.experts(self._routed_rows(x, batch), batch, self._compute, self._shared)

    def _routed_rows(self, x: Tensor, batch: Batch) -> Rows:
        logits = self._router.logits(x)
        route = self._ops.moe.route(logits, self._routing, batch.tokens)
        return Rows(x, *route, self._shape.num_experts)

    def _compute(self, rows: Rows, shared: Tensor | None) -> Tensor:
        """Run this rank's experts on the rows sent to it, and add the `shared` expert's output."""
        ops, shape, (x, weights, ids, _) = self._ops, self._shape, rows
        if self._ranks.expert_groups > 1:
            ids = self._ranks.world.within(ids, self._owned)
        if shape.weighs_inputs:
            x = ops.tensor.scale_rows(x, weights)
            weights, _ = ops.moe.route(weights, Routing(1, normalize=True))  # all ones
        stacks = self._gate_up, self._down
        return ops.moe.experts(x, *stacks, weights, ids, shape.activation, shared)


class LatentExperts(Experts):
    """Experts that run on narrower rows, between two projections that every rank holds whole.

    The router and the shared expert read the full rows.
    """

    def __init__(self, layer: Scope, shape: ExpertShape) -> None:
        assert shape.latent
        super().__init__(layer, replace(shape, shared_inner=0))
        scope = layer / shape.names[0]
        self._narrow = Linear(scope / "fc1_latent_proj", shape.latent, shape.hidden)
        self._widen = Linear(scope / "fc2_latent_proj", shape.hidden, shape.latent)
        self._shared_mlp = shape.shared.build(layer) if shape.shared_inner else None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        rows = self._routed_rows(x, batch)._replace(x=self._narrow(x))
        out = self._widen(self._ranks.experts(rows, batch, self._compute))
        if self._shared_mlp:
            self._ops.tensor.add(self._shared_mlp(x, batch), out)
        return out
