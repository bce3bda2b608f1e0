"""Keeps data-parallel replicas in the same forward pass, since all ranks share their MLPs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from whimbrel.distributed.ranks import Ranks
from whimbrel.ops.batch import DpMetadata

EAGER, PADDED = 0, 1
"""Forms of a pass: never recorded, or one that padding can bring to any size."""


class DpProposal(NamedTuple):
    """The pass that one replica wants to run."""

    tokens: int
    cut: int  # the tokens in its first micro-batch, should it be split
    form: int  # any other number than those above names one recording


class DpDecision(NamedTuple):
    """The pass that all replicas run."""

    whole: DpMetadata
    micro_batches: tuple[DpMetadata, ...]  # none if the pass is not split


class DpSync:
    """Has the replicas agree on the size and form of each forward pass.

    A step is any number of passes of a draft, and then one of the model: its two stages.
    A replica that wants a later stage than another runs the earlier one with no tokens meanwhile.
    NCCL needs all ranks to make and replay a graph together, so a pass is recorded only if it has
    the same form everywhere.
    """

    def __init__(self, ranks: Ranks, least_split: int) -> None:
        """With two-batch overlap, a pass is split once a replica has `least_split` tokens."""
        self._ranks, self._least_split = ranks, least_split
        self.replica = ranks.world.place.at // ranks.replica.place.size  # this rank's
        self._idlers: list[Callable[[DpDecision], object]] = []

    def add_stage(self, idle: Callable[[DpDecision], object]) -> int:
        """Register a model's forward pass, and return its id. Stages added later run earlier.

        `idle` runs that pass with no tokens.
        """
        self._idlers.append(idle)
        return len(self._idlers) - 1

    def agree(self, stage: int, proposal: DpProposal) -> DpDecision:
        """Wait until all replicas have reached `stage`, and return what they agree on."""
        while True:
            told = self._ranks.world.exchange([stage, *proposal])[:: self._ranks.replica.place.size]
            first = max(row[0] for row in told)
            proposals = [
                DpProposal(*row) if at == first else DpProposal(0, 0, EAGER) for at, *row in told
            ]
            decision = self._agree(proposals, may_split=first == 0)
            if first == stage:
                return decision
            self._idlers[first](decision)

    def _agree(self, proposals: Sequence[DpProposal], *, may_split: bool) -> DpDecision:
        if recorded := all(proposal.form == proposals[0].form != EAGER for proposal in proposals):
            proposals = [max(proposals)] * len(proposals)
        tokens, first, _ = zip(*proposals, strict=True)
        whole = DpMetadata(tokens, recorded)
        if not (may_split and self._ranks.interleave and max(tokens) >= self._least_split):
            return DpDecision(whole, ())
        second = tuple(proposal.tokens - proposal.cut for proposal in proposals)
        return DpDecision(whole, (DpMetadata(first, recorded), DpMetadata(second, recorded)))
