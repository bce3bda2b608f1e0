"""What speculation needs of a draft."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from whimbrel.models import Model
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class Draft(ABC):
    target: Any  # the model, which is set later: a draft loads first, so that a bad one fails early
    width = 0  # of the feature that it takes with each token; 0 if it takes none
    taps: tuple[int, ...] = ()  # the model's layers whose inputs make it; none for the final state
    vocabulary: Tensor | None = None  # int32: the model's id for each of its own
    last_id = 2**31 - 1  # that it can embed; any later one only pads the model's vocabulary
    steps: int | None = None  # that its makers recommend
    spans_replicas = False  # whether its MLP is spread over all ranks, as the model's are

    def fuse(self, states: Sequence[Tensor]) -> Tensor:
        """The feature, from the states at `taps`."""
        raise NotImplementedError

    @abstractmethod
    def __call__(self, batch: Batch, features: Tensor | None) -> tuple[Tensor, Tensor]:
        """For `batch.output_rows`: the input of `logits`, and the next token's feature.

        `features` may be overwritten.
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...


class SmallerModel(Draft):
    def __init__(self, model: Model, shared_ids: int) -> None:
        self._model, self.last_id = model, shared_ids - 1

    def __call__(self, batch: Batch, features: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._model(batch), None

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)[:, : self.last_id + 1]
