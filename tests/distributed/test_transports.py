"""Sixteen-bit rows, as on a GPU, with threads for ranks and plain arithmetic for experts."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from whimbrel.backends.pytorch.arrays import torch_type
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.backends.reference.tensor import ReferenceTensor
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.communicator import NcclCommunicator
from whimbrel.distributed.ranks import Place, Rows
from whimbrel.distributed.rendezvous import Rendezvous
from whimbrel.distributed.wiring import connect_ranks
from whimbrel.ops.batch import DpMetadata


class SixteenBitTensor(ReferenceTensor):
    def scratch(self, rows, width, dtype=None):
        return torch.empty(rows, width, dtype=torch_type(dtype or "bfloat16"))


class SixteenBits(ReferenceBackend):
    activation_dtype = "bfloat16"

    def __init__(self):
        super().__init__()
        self.tensor = SixteenBitTensor()


@pytest.mark.parametrize("counts", [(5, 4), (7, 0), (1, 600)])
@pytest.mark.parametrize(("groups", "top_k"), [(1, 2), (2, 1), (2, 3), (4, 2)])
def test_each_row_gets_the_sum_of_its_experts(counts, groups, top_k):
    store, settings = dist.HashStore(), EngineSettings(tp=4, dp=2, ep=groups)

    def rank(at):
        rendezvous = Rendezvous(store, Place(at, 4), Place(at, 4))
        ranks, _ = connect_ranks(
            rendezvous, rendezvous.gloo("hosts", rendezvous.world), SixteenBits(), settings
        )
        random, count = torch.Generator().manual_seed(at // 2), counts[at // 2]
        x = torch.randn(count, 64, generator=random).bfloat16()
        weights, ids = torch.rand(count, 8, generator=random).topk(top_k)
        slots = torch.arange(count) + 31  # the first is in the reserved page, and so is padding
        batch = SimpleNamespace(
            dp_metadata=DpMetadata(counts, False), slots=slots, output_rows=None
        )
        owner, place = ranks.expert_places

        def compute(rows, shared):
            own = ranks.world.within(rows.ids, owner.span(8)) >= 0
            factors = (own * rows.weights * (1 + rows.ids)).sum(1, keepdim=True) / place.size
            return (rows.x * factors + (0 if shared is None else shared)).bfloat16()

        route = weights, ids.int(), 8
        out = ranks.experts(Rows(x, *route), batch, compute, lambda x: x / ranks.experts.place.size)
        expected = x * (1 + (weights * (1 + ids)).sum(1, keepdim=True) * (slots > 31)[:, None])
        torch.testing.assert_close(out.float(), expected, rtol=0.03, atol=0)
        own = x[:, ranks.replica.place.span(64, 24)]
        assert torch.equal(ranks.replica.join(own, 64, 24), x)
        ranks.least(0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(rank, range(4)))


@pytest.mark.parametrize("kind", ["gloo", "deterministic nccl"])
def test_a_sum_has_the_same_bits_in_a_tensor_of_any_size(kind):
    """Gloo's own collectives stand in for NCCL's."""
    store, terms = dist.HashStore(), torch.randn(4, 600, 33, generator=torch.manual_seed(0))
    expected = terms[0] + terms[1] + terms[2] + terms[3]

    def rank(at):
        comm = Rendezvous(store, Place(at, 4), Place(at, 4)).gloo("world", Place(at, 4))
        summing = comm if kind == "gloo" else NcclCommunicator(comm._backend, deterministic=True)
        for rows in 1, 7, 599:
            summing.all_reduce(total := terms[at, :rows].clone())
            assert torch.equal(total, expected[:rows])
        assert torch.equal(summing.reduce_scatter(terms[at]), expected.chunk(4)[at])
        comm.all_gather(total)  # so that none leaves early

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(rank, range(4)))
