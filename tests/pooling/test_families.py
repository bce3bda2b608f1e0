"""Models that embed or score, against sentence-transformers on tiny random checkpoints."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support import pooling
from tests.support.pooling import FAMILIES, LIMIT, embed, score, texts, write_json
from whimbrel import LLM, SamplingParams, WhimbrelError

TEXTS = texts(3, 40, LIMIT - 2, 0, 17, 1)
QUERY, LONG = texts(5, 3 * LIMIT, seed=1)
DOCUMENTS = texts(3, 40, 140, 1, seed=2)
GREEDY = SamplingParams(temperature=0, max_tokens=3)


def load(folder, device="cpu", **flags):
    return LLM(folder, device=device, threads=1, dtype="float32", **flags)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=3e-5)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return cache(lambda family: pooling.write_embedder(tmp_path_factory.mktemp("m"), family))


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_match(embedder, family):
    expected = SentenceTransformer(str(embedder(family))).encode([*TEXTS, LONG])
    others = ("reference", "torch:cpu") if family in ("bert", "modernbert") else ()
    for device in "cpu", *others:
        with load(embedder(family), device) as llm:
            assert_close(embed(llm, [*TEXTS, LONG], truncate_prompt_tokens=-1), expected)


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
def test_a_text_has_the_same_bits_in_any_batch(embedder, family):
    shared = [f"{TEXTS[1]} {text}" for text in texts(5, 30)]  # a prefix that must not be reused
    inputs = [*TEXTS, *shared, [7]]
    with LLM(embedder(family), threads=1, quantization="int8", prefix_cache=False) as llm:
        alone = np.concatenate([embed(llm, [each]) for each in inputs])
    with LLM(embedder(family), threads=2, quantization="int8", max_num_batched_tokens=70) as llm:
        np.testing.assert_array_equal(embed(llm, inputs), alone)
        np.testing.assert_array_equal(embed(llm, inputs[::-1]), alone[::-1])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {}),
        ("xlm-roberta", {"sbert_ce_default_activation_function": "torch.nn.Identity"}),
        ("modernbert", {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True}),
        ("nomic_bert", {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}),
    ],
)
def test_cross_encoders_match(tmp_path, family, options):
    oracle = CrossEncoder(str(pooling.write_cross_encoder(tmp_path, family, **options)))
    pairs = [(QUERY, each) for each in [*DOCUMENTS, LONG]] + [(LONG, QUERY)]
    with load(tmp_path) as llm:
        ours = score(llm, *zip(*pairs, strict=True), truncate_prompt_tokens=-1)
        assert_close(ours, oracle.predict(pairs))
        with pytest.raises(WhimbrelError, match="gives no embeddings"):
            llm.embed(QUERY)


def test_a_causal_reranker_scores_yes_against_no(tmp_path):
    pooling.write_model(tmp_path / "lm", "qwen3", "AutoModelForCausalLM", pooling.PAIR_TEMPLATE)
    oracle = CrossEncoder(str(tmp_path / "lm"))
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    pairs = [(QUERY, each) for each in DOCUMENTS]
    with load(tmp_path / "saved", max_num_batched_tokens=64) as llm:
        assert_close(score(llm, QUERY, DOCUMENTS), oracle.predict(pairs))
        told = score(llm, QUERY, DOCUMENTS, instruction="w5 w6")
        assert_close(told, oracle.predict(pairs, prompt="w5 w6"))
        (cut,) = llm.score(QUERY, LONG, truncate_prompt_tokens=20, use_tqdm=False)
        assert len(cut.prompt_token_ids) == 20
        assert_close(cut.outputs.score, oracle.predict((QUERY, " ".join(LONG.split()[:9]))))
    with (
        load(tmp_path / "saved", chat_template="{{ messages[0].content }}") as llm,
        load(tmp_path / "lm") as plain,
    ):
        ours, theirs = (it.generate(QUERY, GREEDY, use_tqdm=False)[0] for it in (llm, plain))
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids  # it still generates
        with pytest.raises(WhimbrelError, match="roles query and document"):
            llm.score(QUERY, QUERY)


@pytest.mark.parametrize(
    "modes", ["cls", ("max", "cls", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "mean")]
)
def test_a_pipeline_that_sentence_transformers_saved(tmp_path, embedder, modes):
    body = modules.Transformer(str(embedder("bert")), max_seq_length=50, do_lower_case=True)
    pool = modules.Pooling(64, modes, include_prompt=False)
    first = modules.Dense(pool.get_embedding_dimension(), 48)
    second = modules.Dense(48, 24, bias=False, activation_function=torch.nn.GELU())
    prompts = {"query": "w1 w2 ", "document": "w3 "}
    model = SentenceTransformer(
        modules=[body, pool, first, second], prompts=prompts, default_prompt_name="document"
    )
    model.save(str(tmp_path), create_model_card=False)
    inputs = [text.upper() for text in TEXTS]
    with load(tmp_path) as llm:
        assert llm.max_model_len == 50
        assert_close(embed(llm, inputs, truncate_prompt_tokens=-1), model.encode(inputs))
        query = model.encode_query([QUERY])
        assert_close(embed(llm, QUERY, prompt_name="query"), query)
        cosines = model.similarity(query, model.encode_document(DOCUMENTS[:2]))[0]
        assert_close(score(llm, QUERY, DOCUMENTS[:2]), cosines)


def test_nomic_as_its_makers_publish_it(tmp_path):
    folder = pooling.write_embedder(tmp_path, "nomic_bert")
    expected = SentenceTransformer(str(folder)).encode(TEXTS)
    assert "encoder.layers.0.attn.Wqkv.weight" in load_file(folder / "model.safetensors")
    sizes = {"n_embd": 64, "n_inner": 128, "n_layer": 3, "n_head": 2, "n_positions": 8192}
    rest = {"vocab_size": 96, "rotary_emb_base": 1000, "activation_function": "swiglu"}
    write_json(folder / "config.json", {"model_type": "nomic_bert", **sizes, **rest})
    with load(folder) as llm:
        assert_close(embed(llm, TEXTS), expected)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
        ("modules.json", [{"type": "a.Transformer"}, {"type": "a.SpladePooling"}], "SpladePooling"),
        ("modules.json", [{"type": "Transformer"}, {"type": "Pooling", "path": "../x"}], "beside"),
    ],
)
def test_what_is_not_built_is_refused_by_name(tmp_path, file, change, cause):
    path = pooling.write_embedder(tmp_path, "bert") / file
    is_merged = path.exists() and isinstance(change, dict)
    write_json(path, json.loads(path.read_text()) | change if is_merged else change)
    with pytest.raises(WhimbrelError, match=cause):
        load(tmp_path)


def test_a_text_whose_states_are_not_finite_fails_alone(tmp_path):
    tensors = load_file(path := pooling.write_embedder(tmp_path, "bert") / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][7, 0] = np.nan
    save_file(tensors, path)
    with load(tmp_path) as llm:
        before = embed(llm, [[8, 9]])
        with pytest.raises(WhimbrelError, match="NaN"):
            embed(llm, [[8, 9, 7]])
        np.testing.assert_array_equal(embed(llm, [[8, 9]]), before)
