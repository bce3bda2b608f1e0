"""`LayerSpec`, which describes one decoder layer, and the blocks that are built from it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.linear import MlpShape
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor

Branch = Callable[[Tensor, Batch], Tensor]
"""A mixer or an MLP: `[tokens, hidden]` → the same, to be added to the residual stream."""


def _absent(x: Tensor, batch: Batch) -> Tensor:
    """Stand in for a branch that a layer lacks."""
    return x


class MixerShape(Protocol):
    """The sizes and options of the branch that mixes tokens, such as attention."""

    @property
    def hidden(self) -> int: ...

    def check(self) -> None:
        """Raise `ValueError` if the sizes contradict each other."""

    def build(self, layer: Scope, input_norm: Norm) -> Branch:
        """Load the weights under `layer`, and declare the caches. `input_norm` feeds the branch."""


class Block(ABC):
    """One decoder layer. A subclass says how its norms and its two branches are joined.

    A block returns its MLP's output beside the residual stream, so that the next block can add
    the two inside its norm's kernel. `scale` multiplies whatever is added to the stream.
    """

    norm_names: ClassVar[tuple[str, ...]] = ()  # of its norms other than `input_layernorm`

    def __init__(
        self,
        layer: Scope,
        spec: "LayerSpec",
        norm: NormKind,
        scale: float = 1.0,
        input_norm: Norm | None = None,  # for a layer that stores none
    ) -> None:
        self._ops, self._scale, hidden = layer.ops, scale, spec.hidden
        self._adapters = layer.adapters
        self._input_norm = input_norm or (layer / "input_layernorm").norm(hidden, norm)
        self._norms = [(layer / name).norm(hidden, norm) for name in self.norm_names]
        self.mixer = spec.mixer.build(layer, self._input_norm) if spec.mixer else _absent
        self._mlp = spec.mlp.build(layer) if spec.mlp else _absent

    def __call__(
        self, x: Tensor | None, residual: Tensor, batch: Batch, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self.run_branches(self.norm_input(x, residual), residual, batch, rows)

    def norm_input(self, x: Tensor | None, residual: Tensor, scale: float = 1.0) -> Tensor:
        """Add `scale` times the previous block's output `x` to `residual`, and norm the sum."""
        if x is None:
            return self._ops.norm.rms_norm(residual, self._input_norm)
        return self._ops.norm.add_rms_norm(x, residual, self._input_norm, self._scale * scale)

    def run_branches(
        self, x: Tensor, residual: Tensor, batch: Batch, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Run the mixer and the MLP on the normed `x`; return the MLP's output and the residual.

        If `rows` is given, all other rows are dropped once the mixer has cached them.
        """
        mixed = self.mixer(x, batch)
        if rows is not None:
            take = self._ops.tensor.take_rows
            x, mixed, residual = take(x, rows), take(mixed, rows), take(residual, rows)
            self._adapters.keep_outputs()
        return self._after_mixer(x, mixed, residual, batch), residual

    @abstractmethod
    def _after_mixer(self, x: Tensor, mixed: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        """Add the mixer's output `mixed` to `residual` in place, and run the MLP."""


class PreNormBlock(Block):
    """A block with a norm before each branch, as in Llama."""

    norm_names = ("post_attention_layernorm",)

    def _after_mixer(self, x: Tensor, mixed: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        (before_mlp,) = self._norms
        x = self._ops.norm.add_rms_norm(mixed, residual, before_mlp, self._scale)
        return self._mlp(x, batch)


class OneBranchBlock(Block):
    """A block that is one norm and either a mixer or an MLP, as in Nemotron-H."""

    def _after_mixer(self, x: Tensor, mixed: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        return self._mlp(mixed, batch)


class LayerSpec(NamedTuple):
    """One layer of a decoder, as plain data: its two branches, and the block that joins them."""

    mixer: MixerShape | None  # only a `OneBranchBlock` may lack this or the next
    mlp: MlpShape | ExpertShape | None
    block: type[Block] = PreNormBlock
    cache_of: int | None = None  # an earlier layer with the same attention, whose cache it reads

    @property
    def hidden(self) -> int:
        return next(branch.hidden for branch in (self.mixer, self.mlp) if branch)

    def check(self) -> None:
        """Raise `ValueError` if a branch's sizes contradict each other."""
        if self.mixer:
            self.mixer.check()
        if isinstance(self.mlp, ExpertShape):
            self.mlp.check()
