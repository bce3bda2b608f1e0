"""The all-reduce of CPU ranks on one host, with threads for ranks."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import numpy as np
import pytest
import torch.distributed as dist

from tests.support.kernels import assert_same_bits
from whimbrel.backends.cpu import CpuBackend
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed import shared_memory
from whimbrel.distributed.ranks import Place
from whimbrel.distributed.rendezvous import Rendezvous
from whimbrel.distributed.shared_memory import SharedMemoryGroup
from whimbrel.distributed.wiring import connect_ranks


def on_ranks(size, work, host_size=None):
    """Return the results of `work` on each rank's group."""
    store, host_size = dist.HashStore(), host_size or size

    def rank(at):
        rendezvous = Rendezvous(store, Place(at, size), Place(at % host_size, host_size))
        hosts, ops = rendezvous.gloo("hosts", rendezvous.world), CpuBackend("bfloat16", 2)
        ranks, _ = connect_ranks(rendezvous, hosts, ops, EngineSettings(tp=size))
        result = work(ranks.world)
        ranks.least(0)  # no rank closes its sockets early
        return result

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, range(size)))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("rows", [0, 1, 700])  # the last takes three rounds
def test_every_rank_gets_the_sum_in_the_order_of_the_ranks(size, rows):
    terms = np.random.default_rng(0).normal(size=(9, size, rows, 1001)).astype(np.float32)

    def work(group):
        x, sums = np.empty((rows, 1024), np.float32)[:, :1001], []
        replay = group.ops.record(partial(group.sum, x))
        for step, term in enumerate(terms[:, group.place.at]):
            x[:] = term
            time.sleep(0.01 * (step % 4 == group.place.at))
            sums.append((replay() if step % 3 else group.sum(x)).copy())
        assert isinstance(group, SharedMemoryGroup)
        return np.stack(sums)

    for sums in on_ranks(size, work):
        assert_same_bits(sums, reduce(np.add, terms.swapaxes(0, 1)))


def test_an_abort_frees_a_rank_that_waits():
    group, _ = on_ranks(2, lambda group: group)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(group.sum, np.ones((1, 8), np.float32))
        time.sleep(0.05)
        assert not waiting.done()
        group.abort()
        with pytest.raises(RuntimeError, match="aborted"):
            waiting.result(10)


def shares_memory(group):
    assert group.sum(np.ones((1, 8), np.float32)).tolist() == [[2] * 8]
    return isinstance(group, SharedMemoryGroup)


def test_no_file_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "_FOLDER", str(tmp_path))
    assert all(on_ranks(2, shares_memory))
    assert not list(tmp_path.iterdir())


def test_without_the_folder_ranks_warn_and_use_sockets(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shared_memory, "_FOLDER", str(tmp_path / "missing"))
    assert not any(on_ranks(2, shares_memory))
    assert "over sockets" in caplog.text and "No such file" in caplog.text


def test_ranks_on_two_hosts_use_sockets():
    assert not any(on_ranks(2, shares_memory, host_size=1))
