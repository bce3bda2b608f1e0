"""Gemma 4's blocks, its experts beside the MLP, and its per-layer embeddings."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from whimbrel.distributed.ranks import Rows
from whimbrel.layers.blocks import Block
from whimbrel.layers.experts import Experts, ExpertShape
from whimbrel.layers.linear import Linear, MlpShape
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.layers.vocabulary import pack_vocabulary
from whimbrel.ops.activation import GELU_TANH
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor


class DenseBlock(Block):
    """Gemma 3's block as far as the MLP's output, from which `LayerOutput` goes on."""

    norm_names = ("post_attention_layernorm", "pre_feedforward_layernorm")

    def _after_mixer(self, x: Tensor, mixed: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        norm, (after_mixer, before_mlp) = self._ops.norm, self._norms
        x = norm.add_rms_norm(norm.rms_norm(mixed, after_mixer), residual, before_mlp)
        return self._mlp(x, batch)


class MoeBlock(Block):
    """A `DenseBlock` for `ParallelExperts`, which norm the residual stream themselves."""

    norm_names = ("post_attention_layernorm",)

    def _after_mixer(self, x: Tensor, mixed: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        self._ops.tensor.add(self._ops.norm.rms_norm(mixed, self._norms[0]), residual)
        return self._mlp(residual, batch)


@dataclass(frozen=True, kw_only=True)
class ParallelExpertShape(ExpertShape):
    """The sizes of a mixture of experts, and of the MLP that runs beside it."""

    mlp: MlpShape
    norm: NormKind

    def build(self, layer: Scope) -> "ParallelExperts":
        return ParallelExperts(layer, self)


class ParallelExperts(Experts):
    """The sum of an MLP and a mixture of experts, each with a norm before it and one after."""

    def __init__(self, layer: Scope, shape: ParallelExpertShape) -> None:
        super().__init__(layer, shape)
        self._mlp = shape.mlp.build(layer)
        self._before_mlp, self._after_mlp, self._before_experts, self._after_experts = (
            (layer / name).norm(shape.hidden, shape.norm)
            for name in (
                "pre_feedforward_layernorm",
                "post_feedforward_layernorm_1",
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_2",
            )
        )
        gain = (layer / "router.scale").array(shape.hidden) * shape.hidden**-0.5
        self._before_router = Norm(layer.ops.upload(gain), shape.norm.eps)
        scales = (layer / "router.per_expert_scale").array(shape.num_experts)
        self._expert_scales = layer.ops.upload(scales[:, None])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Run both on the residual stream, without changing it: `[tokens, hidden]` → the same."""
        norm = self._ops.norm.rms_norm
        route = self._route(norm(x, self._before_router))
        rows = Rows(norm(x, self._before_experts), *route, self._shape.num_experts)
        total = norm(self._ranks.experts(rows, batch, self._compute), self._after_experts)
        dense = self._mlp(norm(x, self._before_mlp), batch)
        self._ops.tensor.add(norm(dense, self._after_mlp), total)
        return total

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return weights and ids `[tokens, top_k]`, each weight times its expert's own scale."""
        ops, pairs = self._ops, x.shape[0] * self._routing.top_k
        weights, ids = ops.moe.route(self._router.logits(x), self._routing)
        scales = ops.tensor.take_rows(self._expert_scales, ops.view(ids, (pairs,)))
        scaled = ops.tensor.scale_rows(ops.view(weights, (pairs, 1)), scales)
        return ops.view(scaled, ids.shape), ids


class PerLayerEmbedding:
    """An input of `width` for each of `layers`, from a table and from the token's embedding.

    The table is sharded over ranks by token id.
    """

    def __init__(
        self, body: Scope, vocab: int, hidden: int, layers: int, width: int, eps: float
    ) -> None:
        self._ops, self._group = body.ops, body.ranks.replica
        self._span, self._scale = self._group.place.span(vocab), (width / 2) ** 0.5
        table = (body / "embed_tokens_per_layer").matrix(vocab, layers * width, outputs=self._span)
        self._table = pack_vocabulary(body, table)
        self._projection = Linear(body / "per_layer_model_projection", layers * width, hidden)
        gain = (body / "per_layer_projection_norm.weight").array(width) * 0.5**0.5
        # To divide a norm's input by √hidden is to multiply its epsilon by `hidden`.
        self._norm = Norm(body.ops.upload(np.tile(gain, (layers, 1))), eps * hidden)

    def __call__(self, tokens: Tensor, embeddings: Tensor) -> Tensor:
        """Map ids `[tokens]` and embeddings `[tokens, hidden]` to `[tokens, layers · width]`."""
        find = partial(self._ops.linear.embed, table=self._table, scale=self._scale)
        inputs = self._ops.norm.rms_norm(self._projection(embeddings), self._norm)
        self._ops.tensor.add(self._group.look_up(tokens, self._span, find), inputs)
        return inputs


class LayerOutput:
    """The end of a layer: the norm after its MLP, its per-layer input, and `layer_scalar`.

    The layer's output is `scalar · (residual + branch)`. The last norm's weight holds `scalar`, so
    the next norm's kernel can finish the sum by adding `scalar · residual` to the branch.
    """

    def __init__(self, layer: Scope, hidden: int, width: int, eps: float) -> None:
        """`width` is that of the per-layer input, or 0 if there is none."""
        self._ops, self.scalar = layer.ops, float((layer / "layer_scalar").array(1)[0])
        layer.journal.constant(self.scalar, lambda new: setattr(self, "scalar", new))
        last = "post_per_layer_input_norm" if width else "post_feedforward_layernorm"
        gain = (layer / last / "weight").array(hidden) * self.scalar
        self._last_norm = Norm(layer.ops.upload(gain), eps)
        if width:
            self._after_mlp = (layer / "post_feedforward_layernorm").norm(hidden, NormKind(eps))
            self._gate = Linear(layer / "per_layer_input_gate", width, hidden)
            self._projection = Linear(layer / "per_layer_projection", hidden, width)

    def __call__(self, x: Tensor, residual: Tensor, own_input: Tensor | None) -> Tensor:
        """Return `scalar · branch`, from the MLP's output `x`. May add to `residual` in place."""
        ops = self._ops
        if own_input is not None:
            ops.tensor.add(ops.norm.rms_norm(x, self._after_mlp), residual)
            x = self._projection(ops.activation.gate(self._gate(residual), own_input, GELU_TANH))
        return ops.norm.rms_norm(x, self._last_norm)
