"""Models that embed or score, against the reference back end."""

import numpy as np
import pytest

from tests.support import pooling
from tests.support.gpu import HAS_GPU, needs_gpu, on_gpu
from tests.support.pooling import LIMIT, embed, score, texts
from whimbrel import LLM

pytestmark = pytest.mark.usefixtures("interpreter_as_gpu")

SMALL = {"max_num_batched_tokens": 96, "max_num_seqs": 4, "max_total_tokens": 1024}
TEXTS = texts(3, 40, LIMIT - 2, 0, 17, 70) if HAS_GPU else texts(3, 20)


def compare(folder, run, dtype, tolerance, **flags):
    with LLM(folder, device="reference", dtype="float32", **flags) as llm:
        expected = run(llm)
    with LLM(folder, device="cuda", dtype=dtype, **SMALL, **flags) as llm:
        np.testing.assert_allclose(run(llm), expected, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [
        ("modernbert", "float32", 1e-4),
        on_gpu("bert", "float32", 1e-4),
        *(on_gpu(family, "bfloat16", 0.04) for family in pooling.FAMILIES),
    ],
)
def test_embeddings(tmp_path, family, dtype, tolerance):
    folder = pooling.write_embedder(tmp_path, family)
    compare(folder, lambda llm: embed(llm, [*TEXTS, [7]]), dtype, tolerance)


@needs_gpu
def test_int8(tmp_path):
    folder = pooling.write_embedder(tmp_path, "bert")
    compare(folder, lambda llm: embed(llm, TEXTS), "float16", 0.04, quantization="int8")


@needs_gpu
def test_a_cross_encoder(tmp_path):
    folder, (query,) = pooling.write_cross_encoder(tmp_path, "bert"), texts(5, seed=1)
    compare(
        folder, lambda llm: score(llm, query, TEXTS, truncate_prompt_tokens=-1), "float32", 1e-4
    )


@needs_gpu
def test_a_causal_reranker(tmp_path):
    folder, (query,) = pooling.write_causal_reranker(tmp_path), texts(5, seed=1)
    compare(folder, lambda llm: score(llm, query, TEXTS[:2]), "float32", 1e-4)
