"""Every op against the reference. The indexer has further tests in tests/kernels."""

import pytest

from tests.support import latent, op_suite
from tests.support.gpu import HAS_GPU, needs_gpu, open_gpu
from whimbrel.backends.cuda import dispatch
from whimbrel.backends.cuda.mla import latent_attention


@pytest.fixture(params=["bfloat16", "float32"] if HAS_GPU else ["float32"])
def ops(request, monkeypatch):
    *same_bits, expanded, absorbed = dispatch.TABLE["mla_prompt"]
    sooner = expanded._replace(rows=range(20, expanded.rows.stop))
    monkeypatch.setitem(dispatch.TABLE, "mla_prompt", (*same_bits, sooner, absorbed))
    monkeypatch.setattr(latent_attention, "_CHUNK", 100)
    return open_gpu(request.param)


@pytest.mark.slow
class TestAgainstTheReference(op_suite.Suite):
    pass


@needs_gpu
@pytest.mark.parametrize(("heads", "count"), [(16, None), (128, 100)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_the_real_sizes(heads, count, dtype):
    case, ops = latent.Attention(heads, 512, 64, dtype, count), open_gpu("bfloat16")
    for requests in [(0, 1), (600, 1)], [(40, 1), (0, 70), (500, 90)]:
        latent.agree(ops, lambda ops, requests=requests: case.run(ops, requests))
