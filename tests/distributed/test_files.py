"""Ranks check that they have the same files, and that none of their tensors goes unread."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.support.gguf_file import gguf_checkpoint
from tests.support.quantized import edit_tensors
from tests.support.tiny import save, tiny_model
from whimbrel.checkpoint import digests, open_checkpoint
from whimbrel.core.errors import CheckpointError
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.ranks import Place
from whimbrel.distributed.rendezvous import Rendezvous
from whimbrel.distributed.wiring import connect_ranks
from whimbrel.layers import checks
from whimbrel.loader.device import open_backend
from whimbrel.loader.loading import load

FLAGS = {"device": "cpu", "dtype": "float32", "threads": 1, "max_total_tokens": 512}


def errors_of(models, drafts=None, **flags):
    """Load a model on each rank, a thread, and return its error message: empty if it loads."""
    store, size = dist.HashStore(), len(models)

    def rank(at):
        settings = EngineSettings(**FLAGS | flags, tp=size, speculative=drafts and str(drafts[at]))
        rendezvous = Rendezvous(store, Place(at, size), Place(at, size))
        checkpoint = open_checkpoint(str(models[at]))
        ops = open_backend(settings, checkpoint)
        ranks, _ = connect_ranks(
            rendezvous, rendezvous.gloo("hosts", rendezvous.world), ops, settings
        )
        try:
            load(checkpoint, settings, ops, ranks)
        except CheckpointError as error:
            return str(error)
        return ""

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, range(size)))


@pytest.fixture
def copies(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_CHUNK_BYTES", 10_000)
    first = save(tiny_model("llama", intermediate_size=1024), tmp_path / "first")
    return first, shutil.copytree(first, tmp_path / "second")


def test_one_bit_in_another_copy_is_found(copies):
    first, second = copies
    assert errors_of([first, first, first, second]) == [""] * 4
    data = bytearray((path := second / "model.safetensors").read_bytes())
    data[len(data) // 2 - 9] ^= 1  # just before a sample
    path.write_bytes(data)
    for error in errors_of([first, first, first, second]):
        assert "the weights of rank 3 differ from those of rank 0" in error


def test_drafts_must_agree_too(copies, tmp_path):
    first, _ = copies
    other = save(tiny_model("llama", 1, intermediate_size=1024), tmp_path / "other")
    for error in errors_of([first, first], [first, other]):
        assert "the draft" in error and "rank 1 differ" in error


def test_files_that_ranks_share_are_not_read_whole(copies, monkeypatch):
    monkeypatch.setattr(checks, "partial_checksum", None)
    assert errors_of([copies[0]] * 2) == ["", ""]


def test_experts_of_other_ranks_are_not_unused(tmp_path):
    folder = save(tiny_model("mixtral"), tmp_path / "folder")
    file, _ = gguf_checkpoint(tmp_path, "Q8_0", "mixtral")
    assert errors_of([folder] * 2, ep=2) == errors_of([file] * 2, ep=2) == ["", ""]


def test_an_expert_beyond_the_count_is_unused_on_every_rank(tmp_path):
    name = "model.layers.0.block_sparse_moe.experts.6.w1.weight"
    edit_tensors(save(tiny_model("mixtral"), tmp_path), {name: lambda _: torch.ones(1)})
    for error in errors_of([tmp_path] * 2, ep=2):
        assert f"{name} is not used" in error
