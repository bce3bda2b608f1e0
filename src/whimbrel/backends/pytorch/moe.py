"""Routing and routed experts in PyTorch."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from whimbrel.backends.pytorch.activation import TorchActivation
from whimbrel.backends.pytorch.context import TorchOps
from whimbrel.backends.pytorch.linear import TorchLinear
from whimbrel.backends.pytorch.packing import Matrix, pack
from whimbrel.backends.pytorch.ranking import top_indices
from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import RELU2, MlpActivation
from whimbrel.ops.moe import MoeOps, Routing
from whimbrel.ops.weights import Weight


class TorchMoe(TorchOps, MoeOps):
    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> list[Matrix]:
        return [pack(self.context, parts, quantization) for parts in experts]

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
        gate_up: list[Matrix],
        down: list[Matrix],
        weights: Tensor,
        ids: Tensor,
        activation: MlpActivation,
        shared: Tensor | None = None,
    ) -> Tensor:
        linear, out = (
            TorchLinear(self.context, TorchActivation(self.context)),
            x.new_empty(len(x), down[0].rows),
        )

        def work(x: Tensor, shared: Tensor | None, out: Tensor) -> None:
            terms = weights.new_zeros(*ids.shape, out.shape[1])
            for expert in set(ids.flatten().tolist()) - {-1}:
                tokens, slots = torch.nonzero(ids == expert, as_tuple=True)
                if activation == RELU2:
                    up = linear.linear(x[tokens], gate_up[expert])
                    inner = TorchActivation(self.context).relu2(up)
                else:
                    inner = linear.gated_linear(x[tokens], gate_up[expert], activation)
                factors = weights[tokens, slots][:, None]
                terms[tokens, slots] = linear.linear(inner, down[expert]) * factors
            out.copy_(terms.sum(dim=1) + (0 if shared is None else shared))

        self.context.host_callback(work, x, shared, out)
        return out


def _choose(ranks: Tensor, routing: Routing) -> Tensor:
    """The best `top_k` experts of the best `kept_groups` groups: `[tokens, top_k]`."""
    groups = ranks.unflatten(1, (routing.groups, -1))
    best = groups.sort(dim=2).values[..., -1 if routing.bias is None else -2 :].sum(dim=2)
    kept = torch.zeros_like(best).scatter(1, top_indices(best, routing.kept_groups), 1.0)
    return top_indices(
        groups.masked_fill(kept[..., None] == 0, -torch.inf).flatten(1), routing.top_k
    )
