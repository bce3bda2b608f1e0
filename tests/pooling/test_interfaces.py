"""Embedding and scoring over HTTP, in a batch and from the command line, against `LLM`."""

import json

import numpy as np
import pytest

from tests.support import pooling, toy
from tests.support.pooling import LIMIT, embed, score, texts
from tests.support.serving import serving, whimbrel
from whimbrel import LLM, WhimbrelError

QUERY, LONG, *TEXTS = texts(4, LIMIT, 3, 40, 17, 9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pooling.write_embedder(tmp_path_factory.mktemp("embedder"), "bert")


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--threads=1") as server:
        yield server
        assert "Traceback" not in server.log


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data])


def test_openais_client(server, llm):
    create, expected = server.openai.embeddings.create, embed(llm, TEXTS)
    ids = [llm.tokenize(text) for text in TEXTS]
    reply = create(model="m", input=TEXTS)  # which asks for base64
    assert (reply.model, reply.usage.total_tokens) == ("m", sum(map(len, ids)))
    np.testing.assert_array_equal(vectors(reply), expected)
    np.testing.assert_array_equal(vectors(create(model="m", input=ids)), expected)
    for one in TEXTS[0], ids[0]:
        reply = create(model="m", input=one, encoding_format="float")
        np.testing.assert_array_equal(vectors(reply), expected[:1])

    cut = expected[:, :10] / np.linalg.norm(expected[:, :10], axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(create(model="m", input=TEXTS, dimensions=10)), cut, 1e-5)
    reply = create(
        model="m", input=f"{QUERY} {LONG} " * 999, extra_body={"truncate_prompt_tokens": 6}
    )
    np.testing.assert_array_equal(vectors(reply), embed(llm, QUERY))
    server.wait_until_idle()


def test_rerank_and_score(server, llm):
    scores = score(llm, QUERY, TEXTS).tolist()
    np.testing.assert_allclose(scores, embed(llm, TEXTS) @ embed(llm, QUERY)[0], 1e-5)
    best = [
        {"index": at, "document": {"text": TEXTS[at]}, "relevance_score": scores[at]}
        for at in np.argsort(scores)[::-1].tolist()
    ]
    for path in "/v1/rerank", "/v2/rerank", "/rerank":
        assert server.post(path, query=QUERY, documents=TEXTS)["results"] == best
    documents = [{"text": text} for text in TEXTS]
    reply = server.post(
        "/rerank", query=QUERY, documents=documents, top_n=1, return_documents=False
    )
    assert reply["results"] == [{"index": best[0]["index"], "relevance_score": max(scores)}]

    data = [{"object": "score", "index": at, "score": it} for at, it in enumerate(scores)]
    assert server.post("/v1/score", text_1=QUERY, text_2=TEXTS)["data"] == data
    assert server.post("/score", queries=[QUERY] * len(TEXTS), items=TEXTS)["data"] == data


@pytest.mark.parametrize(
    ("path", "body", "field", "cause"),
    [
        ("/v1/embeddings", {"input": ["w1", LONG]}, "input", f"input[1] has {LIMIT + 2} tokens"),
        ("/v1/embeddings", {"input": LONG * 9999}, "input", f"limit of {LIMIT} tokens"),
        ("/v1/embeddings", {"input": []}, "input", "length >= 1"),
        ("/v1/embeddings", {"input": [[]]}, "input", "no tokens"),
        ("/v1/embeddings", {"input": [1, "w1"]}, "input", "list of token ids"),
        ("/v1/embeddings", {"input": [96]}, "input", "outside the vocabulary"),
        ("/v1/embeddings", {"input": ["w1"] * 2049}, "input", "the limit is 2048"),
        ("/v1/embeddings", {"input": "w1", "dimensions": 65}, "dimensions", "from 1 to 64"),
        ("/v1/embeddings", {"input": "w1", "prompt_name": "x"}, "prompt_name", "prompts: none"),
        (
            "/v1/embeddings",
            {"input": "w1", "truncate_prompt_tokens": 2},
            "truncate_prompt_tokens",
            "need 3",
        ),
        ("/v1/rerank", {"query": LONG, "documents": ["w1"]}, "query", "past this model's limit"),
        ("/v1/score", {"text_1": ["w1"] * 2, "text_2": TEXTS}, "text_1", "2 queries for 4"),
        ("/v1/score", {"text_1": "w1"}, "documents", "exactly one of"),
        ("/v1/completions", {"prompt": "w1"}, "model", "does not generate"),
    ],
)
def test_refusals(server, path, body, field, cause):
    reply = server.call(path, body)
    error = json.loads(reply.data)["error"]
    assert (reply.status, error["param"]) == (400, field) and cause in error["message"]


def test_a_model_that_generates_does_not_embed(tmp_path):
    folder = toy.babbler(tmp_path)
    with LLM(folder, threads=1) as llm, pytest.raises(WhimbrelError, match="does not embed"):
        llm.embed("a")


@pytest.mark.slow
def test_the_embed_command(tmp_path, folder, llm):
    lines = [*TEXTS, "", QUERY]
    (source := tmp_path / "in.txt").write_text("\r\n".join(lines) + "\r\n \r\n", "utf-16")
    done = whimbrel("embed", folder, source, "-o", tmp_path / "out.npy", "--threads=1")
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), embed(llm, lines))
    assert "must not be the input" in whimbrel("embed", folder, source, "-o", source).stderr


@pytest.mark.slow
def test_the_embed_command_in_a_pipe(folder, llm):
    words, text = ("embed", folder, "-", "--threads=1"), f"{QUERY}\n{LONG}"
    assert f"line 2 has {LIMIT + 2} tokens" in whimbrel(*words, input=text).stderr
    rows = whimbrel(*words, "--truncate-prompt-tokens", "-1", input=text).stdout.splitlines()
    expected = embed(llm, [QUERY, LONG], truncate_prompt_tokens=-1)
    assert list(map(json.loads, rows)) == expected.tolist()


@pytest.mark.slow
def test_a_batch(tmp_path, folder, llm):
    bodies = {
        "/v1/embeddings": {"input": TEXTS},
        "/v1/score": {"text_1": QUERY, "text_2": TEXTS},
        "/v1/rerank": {"query": QUERY, "documents": [LONG]},
    }
    rows = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = whimbrel("batch", folder, "-i", source, "-o", tmp_path / "out.jsonl", "--threads=1")
    assert "3 rows" in done.stderr and "documents[0] has" in done.stderr, done.stderr
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    replies = {row["custom_id"]: row["response"]["body"] for row in rows}
    assert [it["embedding"] for it in replies["/v1/embeddings"]["data"]] == embed(
        llm, TEXTS
    ).tolist()
    assert [it["score"] for it in replies["/v1/score"]["data"]] == score(llm, QUERY, TEXTS).tolist()
