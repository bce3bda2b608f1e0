"""The interface of a draft model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from whimbrel.models import Model
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class Draft(ABC):
    """A model that proposes draft tokens, from tokens and perhaps the target's hidden states."""

    target: Any  # the target model, set later: a draft loads first, so that a bad one fails early
    width = 0  # of the target's features that it takes with each token; 0 if it takes none
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it fuses; () for the final state
    vocabulary: Tensor | None = None  # int32 `[draft vocab]`: the target's id for each token
    last_id = 2**31 - 1  # the last token that it can embed; later ones pad the target's vocabulary
    steps: int | None = None  # the number of draft steps that its config recommends
    spans_replicas = False  # whether its MLP is sharded over all ranks, as the target's are

    def fuse(self, states: Sequence[Tensor]) -> Tensor:
        """Combine the target's states at `taps`, each `[tokens, hidden]`, to `[tokens, width]`."""
        raise NotImplementedError

    @abstractmethod
    def __call__(self, batch: Batch, features: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run a forward pass on `features` `[tokens, width]`, which it may overwrite.

        Return the input of `logits` and the next step's features, for `batch.output_rows`.
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the draft's LM head: `[rows, hidden]` → float32 `[rows, draft vocab]`."""


class SmallerModel(Draft):
    """A whole language model as a draft. Its first `shared_ids` token ids are the target's."""

    def __init__(self, model: Model, shared_ids: int) -> None:
        self._model, self.last_id = model, shared_ids - 1

    def __call__(self, batch: Batch, features: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._model(batch), None

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)[:, : self.last_id + 1]
