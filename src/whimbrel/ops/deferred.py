"""The interface of a back end that rounds a model's weights after the model is built."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from whimbrel.ops.tensor import Array

Advance = Callable[[float], object]
"""Gets the share of some work that is done, from 0 to 1."""


class DeferredRounding(ABC):
    """The matrices that `--quantization` applies to, which have memory but no values yet.

    They get them from `round`, or from `adopt` if an earlier launch has done that work.
    """

    arithmetic: object  # equal wherever `round` gives the same bytes

    @property
    @abstractmethod
    def needs_sample(self) -> bool:
        """Whether any matrix is calibrated."""

    @abstractmethod
    def close(self) -> None:
        """Round the matrices that are packed from now on at once."""

    @abstractmethod
    def round(self, run_sample: Callable[[], object] | None, advance: Advance) -> None:
        """Round all that waits. It may be called again, once weights have been overwritten.

        `run_sample` runs the model once. Each calibrated matrix is rounded as the sample reaches
        it, for the inputs that it then has. Without a sample, their values mean nothing.
        """

    @abstractmethod
    def buffers(self) -> list[Array]:
        """All that `round` writes, as flat arrays of bytes."""

    @abstractmethod
    def adopt(self, buffers: Sequence[Array]) -> None:
        """Use this memory, which holds what `round` would write, in place of `buffers()`."""
