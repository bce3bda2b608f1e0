"""Routing and routed experts in PyTorch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from whimbrel.backends.pytorch.activation import TorchActivation
from whimbrel.backends.pytorch.context import TorchContext, TorchOps
from whimbrel.backends.pytorch.linear import TorchLinear
from whimbrel.backends.pytorch.packing import Matrix, pack_stack
from whimbrel.backends.pytorch.ranking import top_indices
from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import RELU2, MlpActivation
from whimbrel.ops.moe import MoeOps, Routing
from whimbrel.ops.weights import Weight

_FEW_TOKENS = 32  # for which a product by every expert costs little more than reading them
_COPY_COST = 3  # a copied weight is read, written and read again


class TorchMoe(TorchOps, MoeOps):
    def __init__(self, context: TorchContext, linear: TorchLinear | None = None) -> None:
        super().__init__(context)
        self._linear = linear or TorchLinear(context, TorchActivation(context))

    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Matrix:
        return pack_stack(self.context, count, experts, quantization)

    def route(
        self, logits: Tensor, routing: Routing, tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        match routing.scoring:
            case "softmax":
                scores = logits.softmax(dim=1)
            case "sigmoid":
                scores = logits.sigmoid()
            case "sqrtsoftplus":
                scores = torch.nn.functional.softplus(logits).sqrt()
        if routing.table is None:
            ids = _choose(logits if routing.bias is None else scores + routing.bias, routing)
        else:
            ids = routing.table[tokens].long()
        weights = scores.gather(1, ids)
        if routing.normalize:
            weights /= weights.sum(dim=1, keepdim=True) + 1e-20
        return weights * routing.scale, ids.int()

    def experts(
        self,
        x: Tensor,
        gate_up: Matrix,
        down: Matrix,
        weights: Tensor,
        ids: Tensor,
        activation: MlpActivation,
        shared: Tensor | None = None,
    ) -> Tensor:
        steps, mlp = self.context.steps, _Mlp(self._linear, gate_up, down, activation)
        copies = ids.numel() * (_COPY_COST if down.format == "dense" else 1)
        if copies <= len(down):
            outputs = mlp.chosen(x, ids)
        elif len(x) <= _FEW_TOKENS or (steps and steps.is_decode):
            outputs = mlp.every(x, ids)
        else:
            outputs = x.new_empty(*ids.shape, down.rows)
            self.context.host_callback(mlp.in_turn, x, ids, outputs)
        total = (outputs * weights[..., None]).masked_fill(ids[..., None] < 0, 0).sum(dim=1)
        return (total if shared is None else total + shared).to(x.dtype)


class _Mlp(NamedTuple):
    """Three ways to run `[tokens, hidden]` through the experts `ids`: `[tokens, top_k, hidden]`.

    The output for an id of −1 is unspecified.
    """

    linear: TorchLinear
    gate_up: Matrix
    down: Matrix
    activation: MlpActivation

    def chosen(self, x: Tensor, ids: Tensor) -> Tensor:
        """Copy an expert's weights for each token that chose it."""
        rows = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)
        return self._run(rows[:, None], ids.flatten().clamp(min=0)).view(*ids.shape, self.down.rows)

    def every(self, x: Tensor, ids: Tensor) -> Tensor:
        """Run every expert on every token, and keep the outputs that were chosen."""
        outputs = self._run(x.expand(len(self.down), -1, -1))
        return outputs[ids.clamp(min=0), self.linear.arange(len(x))[:, None]]

    def in_turn(self, x: Tensor, ids: Tensor, out: Tensor) -> None:
        """Run each expert on its own tokens, for prompts. This waits for the device, once."""
        flat = ids.flatten()
        counts = sorted(Counter(flat.tolist()).items())
        groups = flat.float().argsort().split([count for _, count in counts])
        for (expert, _), pairs in zip(counts, groups, strict=True):
            if expert != -1:
                inner = self.linear.linear(x[pairs // ids.shape[1]], self.gate_up.at(expert))
                outputs = self.linear.linear(self._activate(inner), self.down.at(expert))
                out.flatten(0, 1)[pairs] = outputs

    def _run(self, x: Tensor, chosen: Tensor | None = None) -> Tensor:
        inner = self._activate(self.linear.batched(x, self.gate_up, chosen))
        return self.linear.batched(inner, self.down, chosen)

    def _activate(self, x: Tensor) -> Tensor:
        ops = self.linear.activation
        return ops.relu2(x) if self.activation == RELU2 else ops.gate_halves(x, self.activation)


def _choose(ranks: Tensor, routing: Routing) -> Tensor:
    """The best `top_k` experts of the best `kept_groups` groups: `[tokens, top_k]`."""
    if routing.kept_groups == routing.groups:
        return top_indices(ranks, routing.top_k)
    groups = ranks.unflatten(1, (routing.groups, -1))
    best = groups.sort(dim=2).values[..., -1 if routing.bias is None else -2 :].sum(dim=2)
    kept = torch.zeros_like(best).scatter(1, top_indices(best, routing.kept_groups), 1.0)
    return top_indices(
        groups.masked_fill(kept[..., None] == 0, -torch.inf).flatten(1), routing.top_k
    )
