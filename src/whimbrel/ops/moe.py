"""Mixtures of experts: routing, and the routed MLPs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import MlpActivation
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import Packed, Weight

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class Routing:
    """How a router chooses experts: the `top_k` of the highest rank, the lower id on a tie.

    An expert's rank is its logit or, if there is a `bias`, its score plus that. A group's rank is
    that of its best expert or, if there is a `bias`, the sum of its best two.
    """

    top_k: int
    normalize: bool  # whether the kept scores are scaled to sum to 1
    scoring: Scoring = "softmax"
    scale: float = 1.0  # of the weights, last of all
    groups: int = 1  # equal runs of experts
    kept_groups: int = 1  # that experts may be chosen from
    bias: Tensor | None = None  # float32 [experts]
    table: Tensor | None = None  # int32 [vocab, top_k]: if given, the token alone chooses


class MoeOps(ABC):
    """Ops that choose experts and run them, on weights that `pack_experts` lays out."""

    is_offloaded = False  # whether the experts are in host memory, off the back end's device

    @abstractmethod
    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Packed:
        """Pack `count` experts of one shape and `kind`, one at a time, as `pack` does a matrix."""

    @abstractmethod
    def route(
        self, logits: Tensor, routing: Routing, tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Choose each token's experts from router logits `[tokens, experts]`.

        Returns float32 weights and int32 ids `[tokens, top_k]`, best first. `tokens` is needed if
        `routing` has a table.
        """

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        gate_up: Packed,
        down: Packed,
        weights: Tensor,
        ids: Tensor,
        activation: MlpActivation,
        shared: Tensor | None = None,
    ) -> Tensor:
        """Run each token through its experts, and add their weighted outputs to `shared`.

        `x`, `shared` and the result are `[tokens, hidden]`. The outputs are summed in the order of
        `ids`, and an id of −1 adds nothing. With `RELU2`, `gate_up` holds only up projections.
        """
