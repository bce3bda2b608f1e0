"""A launch that is like an earlier one takes its compiled kernel, and no other launch does."""

import weakref
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch

from tests.backends.cuda.sweep import H100
from tests.support.gpu import assert_close, normal
from whimbrel.backends.cuda.tma import describe
from whimbrel.ops.norm import Norm

ROWS = torch.zeros(64, 64, dtype=torch.float16)
UNALIGNED = ROWS.flatten()[4:]


def launch_all(gpu, *launches):
    """A stand-in for a Triton kernel, after launches of an argument and options each."""
    kernel = MagicMock()
    for argument, options in launches:
        gpu.launch(kernel, (3,), argument, **options)
    return kernel


@pytest.mark.parametrize("grid", [(5,), (5, 2), (5, 2, 7)])
def test_a_repeated_launch_gets_its_own_arguments_and_grid(grid):
    gpu, other = replace(H100), ROWS.clone()
    kernel = launch_all(gpu, (ROWS, {}))
    gpu.launch(kernel, grid, other)
    kernel.run.assert_called_once()
    by_grid = kernel.run.return_value.__getitem__
    assert by_grid.call_args.args[0][:3] == (*grid, 1, 1)[:3]
    tensor, sm = by_grid.return_value.call_args.args
    assert tensor is other and sm == 90


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ROWS, ROWS.float()),
        (ROWS, UNALIGNED),
        (ROWS, None),
        (1, 16),
        (1, 1.0),
        (1, True),
        ((ROWS, 1), (UNALIGNED, 1)),
        (describe(ROWS, 16, 64), describe(ROWS, 32, 64)),
        (describe(ROWS, 16, 64), describe(ROWS.bfloat16(), 16, 64)),
        (describe(ROWS, 16, 64), describe(ROWS, 16, 64, swizzled=True)),
    ],
)
def test_other_arguments_go_to_triton(first, second):
    kernel = launch_all(replace(H100), *[(first, {}), (second, {})] * 2)
    assert kernel.run.call_count == 2


def test_other_options_go_to_triton():
    options = {}, {"num_warps": 4}, {"num_warps": 8}, {"num_stages": 4}
    kernel = launch_all(replace(H100), *[(ROWS, each) for each in options] * 2)
    assert kernel.run.call_count == len(options)


def test_another_kernel_goes_to_triton():
    gpu = replace(H100)
    assert [launch_all(gpu, (ROWS, {})).run.call_count for _ in range(2)] == [1, 1]


def test_on_amd_every_launch_goes_to_triton():
    assert launch_all(replace(H100, sm=0), (ROWS, {}), (ROWS, {})).run.call_count == 2


def test_old_sizes_are_forgotten(monkeypatch):
    monkeypatch.setattr("whimbrel.backends.cuda.gpu._MOST_LAUNCH_KEYS", 4)
    kernel = launch_all(replace(H100), *[(size, {}) for size in (*range(5), 4, 0)])
    assert kernel.run.call_count == 6


def test_no_tensor_is_kept():
    gpu, tensor = replace(H100), ROWS.clone()
    alive = weakref.ref(tensor)
    launch_all(gpu, (tensor, {}), ((tensor,), {}), (describe(tensor, 16, 64), {})).reset_mock()
    del tensor
    assert alive() is None


def test_rows_that_start_anywhere_after_aligned_ones(half):
    """On a GPU, the kernel for aligned rows would fault on the others."""
    wide, norm = normal(half, 4, 1024)[0], Norm(half.upload(torch.ones(512).numpy()), 1e-6)
    for start in 0, 8, 4, 1, 9, 0:
        x = wide[:, start : start + 512]
        expected = torch.nn.functional.rms_norm(x.float(), (512,), eps=1e-6)
        assert_close(half, half.norm.rms_norm(x, norm), expected.cpu().numpy())
