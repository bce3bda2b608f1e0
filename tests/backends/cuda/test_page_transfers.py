"""Pages and weights that leave a GPU for pinned memory, and come back."""

import numpy as np
import pytest
import torch

from tests.support.engine import random_prompt, run
from tests.support.gpu import HALF, needs_gpu
from tests.support.tiers import HIT, PARAMS, PROMPT, check_restart, saving
from tests.support.tiny import HYBRID, save, tiny_model
from whimbrel.backends.pytorch import storage

pytestmark = needs_gpu


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32"])
@pytest.mark.parametrize("rows", [255, 1025, 9001])
def test_an_upload_in_pieces_is_whole_when_it_returns(half, rows, dtype):
    array = np.random.default_rng(0).integers(0, 200, (rows, 4099), np.uint8).astype(dtype)
    expected, tensor = array.copy(), half.upload(array)
    array[:] = 0
    np.testing.assert_array_equal(half.read(tensor)(), expected)


@pytest.mark.parametrize("widths", [(2**21, 2**20), (6, 2**20 + 1), ()], ids=str)
def test_pages_are_overwritten_while_they_leave(half, widths):
    """The batch before is written over each one, before anything waits for its copy."""
    caches = [torch.randint(256, (40, width), dtype=torch.uint8, device="cuda") for width in widths]
    expected = [cache.roll(8, 0) for cache in caches]
    batches = np.arange(40).reshape(5, 8).tolist()
    data = [wait() for wait in half.read_pages(caches, batches[-1])]
    for pages in batches:
        waits = half.read_pages(caches, pages)
        half.write_pages(caches, pages, data)
        data = [wait() for wait in waits]
    assert all(map(torch.equal, caches, expected))
    assert {len(page) for page in data} == {sum(widths)}


def test_a_hit_in_host_memory_or_on_disk_has_the_same_bits(tmp_path):
    model = save(tiny_model(HYBRID), tmp_path / "model")
    flags = {"device": "cuda", "dtype": HALF, "max_num_batched_tokens": HIT}
    check_restart(model, tmp_path / "cache", max_total_tokens=512, **flags)
    prompts = PROMPT, random_prompt(150, 1), random_prompt(150, 2), PROMPT
    model = save(tiny_model("llama"), tmp_path / "dense")
    with saving(model, None, host_cache_size="9M", max_total_tokens=192, **flags) as engine:
        cold, *_, warm = (run(engine, [each], **PARAMS)[0] for each in prompts)
    assert warm == cold and warm.cached_tokens == HIT


def test_pinned_memory_is_reused_only_once_its_weights_are_back():
    tensors = [torch.randn(2**21 + 3, device="cuda") for _ in range(3)]
    expected = [tensor.clone() for tensor in tensors]
    for _ in range(2):
        restores = [storage.release(tensor, keep=True) for tensor in tensors]
        while restores:
            restores.pop()()
    assert all(map(torch.equal, tensors, expected))
