"""Published models that embed or score, against sentence-transformers."""

from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.pooling import E5, MINILM, MS_MARCO, embed, score
from whimbrel import LLM

pytestmark = pytest.mark.slow

LICENSE = (Path(__file__).parents[2] / "LICENSE").read_text()
TEXTS = ["", ".", "yes", "Hi", "Où est la gare ? 车站在哪里", LICENSE, *LICENSE.split("\n\n")[:12]]


@pytest.mark.parametrize("name", [MINILM, E5])
def test_embeddings(name):
    expected = SentenceTransformer(name).encode(TEXTS, batch_size=1)
    for flags, least in ({"dtype": "float32"}, 0.9999), ({"quantization": "int8"}, 0.998):
        with LLM(name, threads=1, **flags) as llm:
            ours = embed(llm, TEXTS, truncate_prompt_tokens=-1)
            np.testing.assert_array_equal(embed(llm, TEXTS[-1]), ours[-1:])
        assert (ours * expected).sum(axis=1).min() >= least


def test_reranking():
    query = "What does the word Licensor mean?"
    expected = CrossEncoder(MS_MARCO).predict([(query, text) for text in TEXTS], batch_size=1)
    for flags, tolerance in ({"dtype": "float32"}, 1e-3), ({"quantization": "int8"}, 0.3):
        with LLM(MS_MARCO, threads=1, **flags) as llm:
            ours = score(llm, query, TEXTS, truncate_prompt_tokens=-1)
        np.testing.assert_allclose(ours, expected, atol=tolerance)
