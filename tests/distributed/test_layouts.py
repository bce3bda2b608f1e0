"""Real processes against one rank, in float32."""

from contextlib import closing

import numpy as np
import pytest

from tests.support.drafts import RandomHead, random_head
from tests.support.engine import assert_same_answers, open_engine, random_prompt, run
from tests.support.quantized import SCHEMES, WITH_HEAD_AND_ROUTER, quantized_checkpoint
from tests.support.ranks import OVERLAP, check_layout
from tests.support.tiny import save, tiny_model
from whimbrel import WhimbrelError
from whimbrel.core.request import Request, TokenMask
from whimbrel.core.sampling import SamplingParams
from whimbrel.engine.constraints import MaskSchedule

slow = pytest.mark.slow
FLAGS = {"device": "cpu", "dtype": "float32", "max_total_tokens": 4096}
LAYOUTS = [
    {"tp": 2},
    {"tp": 4, "ep": 2},
    {"tp": 2, "dp": 2},
    {"tp": 4, "dp": 2},
    {"tp": 2, "dp": 2, "ep": 2} | OVERLAP,
    {"tp": 4, "dp": 2, "ep": 2} | OVERLAP,
    {"tp": 4, "dp": 4, "ep": 4},
]


def build(kind, folder):
    if kind == "awq":
        sizes = {"num_experts": 8, "mlp_only_layers": [0], "attention_bias": True}
        scheme = SCHEMES["awq"]
        return quantized_checkpoint(folder, scheme, "qwen3_moe", WITH_HEAD_AND_ROUTER, **sizes)[0]
    overrides = {"llama": {"attention_bias": True, "mlp_bias": True, "intermediate_size": 200}}
    return save(tiny_model(kind, **overrides.get(kind, {})), folder)


def cases():
    """Every layout runs in `make test` with one kind of model, and in the slow stage with all."""
    kinds = ["llama", "awq", "deepseek_v32", "granitemoeshared"]
    for index, layout in enumerate(LAYOUTS):
        for kind in kinds:
            if kind != "llama" or "ep" not in layout:
                marks = () if kind == kinds[(0, 1, 3, 0, 2, 1, 2)[index]] else slow
                if kind != "granitemoeshared" or layout.get("ep", 1) < 4:  # it has six experts
                    yield pytest.param(kind, layout, marks=marks, id=f"{kind}-{layout}")


@pytest.mark.parametrize(("kind", "layout"), list(cases()))
def test_a_layout(tmp_path, kind, layout):
    check_layout(build(kind, tmp_path), FLAGS, layout)


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v4",
        *(
            pytest.param(name, marks=slow)
            for name in ("gemma4_text", "gpt_oss", "llama4_text", "glm_moe_dsa")
        ),
    ],
)
def test_a_family_with_everything(tmp_path, family):
    check_layout(build(family, tmp_path), FLAGS, LAYOUTS[5])


def test_experts_that_get_nothing(tmp_path):
    model = tiny_model("deepseek_v3", n_group=1, topk_group=1)
    model.model.layers[1].mlp.gate.e_score_correction_bias[4:] = -100  # all of the second rank's
    for layout in {"tp": 2, "ep": 2}, {"tp": 2, "dp": 2, "ep": 2}:
        check_layout(save(model, tmp_path), FLAGS, layout)


@pytest.mark.parametrize(
    ("drafter", "layout"),
    [
        ("mtp", LAYOUTS[4]),
        ("eagle3", LAYOUTS[0]),
        pytest.param("eagle3", LAYOUTS[3], marks=slow),
        pytest.param("dflash", LAYOUTS[0], marks=slow),
        pytest.param("dflash", LAYOUTS[4], marks=slow),
        pytest.param("mtp", LAYOUTS[1], marks=slow),
        pytest.param("mtp", LAYOUTS[3], marks=slow),
        pytest.param("itself", LAYOUTS[5], marks=slow),
        pytest.param("ngram", LAYOUTS[4], marks=slow),
    ],
    ids=str,
)
def test_speculation(tmp_path, drafter, layout):
    family = "llama" if drafter == "eagle3" else "deepseek_v3"
    save(target := tiny_model(family, num_hidden_layers=3), tmp_path)
    if drafter == "mtp":
        RandomHead(target, "mtp").save_into(tmp_path)
    elif drafter != "ngram":
        own = drafter == "itself"
        drafter = str(tmp_path) if own else random_head(target, drafter).save(tmp_path / "head")
    flags = FLAGS | {"speculative": drafter, "speculative_adaptive": False}
    if drafter != "ngram":
        flags |= {"speculative_steps": 3, "speculative_topk": 2, "speculative_tokens": 7}
    _, dp_metadata = check_layout(tmp_path, flags, layout)
    assert dp_metadata.verified > 0


@pytest.mark.parametrize(
    ("speculates", "layout"),
    [
        (True, LAYOUTS[4]),
        *(pytest.param(*it, marks=slow) for it in [(False, LAYOUTS[4]), (True, LAYOUTS[0])]),
    ],
    ids=str,
)
def test_a_hybrid(tmp_path, speculates, layout):
    """Each micro-batch must store its own requests' accepted rows, so the draft errs at times."""
    save(model := tiny_model("qwen3_next"), tmp_path)
    model.lm_head.weight.data[::3] *= 0.9
    draft = {"speculative": save(model, tmp_path / "draft"), "speculative_adaptive": False}
    _, load = check_layout(tmp_path, FLAGS | (draft if speculates else {}), layout)
    assert (2 < load.accept_length < 5) == speculates


def test_ranks_agree_on_the_depth_and_on_unseeded_draws(tmp_path):
    folder = build("llama", tmp_path)
    with closing(open_engine(folder, **FLAGS, tp=2, speculative=str(folder))) as engine:
        (answer,) = run(engine, [prompt := random_prompt(9)], max_tokens=80, logprobs=0)
    (scored,) = run(open_engine(folder, **FLAGS), [prompt + answer.tokens], prompt_logprobs=0)
    expected = [each.logprob for each in scored.prompt_logprobs[8:]]
    np.testing.assert_allclose([each.logprob for each in answer.logprobs], expected, atol=1e-3)


def test_replicas_cache_constraints_and_cancelling(tmp_path):
    folder = build("llama", tmp_path)
    with closing(open_engine(folder, **FLAGS, tp=2, dp=2)) as engine:
        prompts = [random_prompt(100, seed) for seed in range(4)]
        run(engine, prompts)
        for prompt in prompts[::-1]:
            assert run(engine, [prompt])[0].cached_tokens == 96

        tokens = {-1: [], -2: [], -3: []}
        for id in tokens:
            script = [TokenMask([step - id], only=True) for step in range(6)]
            engine.add(Request(id, [5, 6], SamplingParams(max_tokens=6)), MaskSchedule(script, 203))
        while engine.busy:
            for update in engine.step():
                tokens[update.request_id] += update.tokens
            if len(tokens[-3]) == 2:
                engine.cancel(-3)
        assert tokens == {-1: [1, 2, 3, 4, 5, 6], -2: [2, 3, 4, 5, 6, 7], -3: [3, 4]}
        assert engine.load().pages_in_use == 0


def test_the_reference_back_end_with_a_small_pool(tmp_path):
    folder, flags = build("gemma3_text", tmp_path), FLAGS | {"max_total_tokens": 320}
    with closing(open_engine(folder, **flags | {"device": "reference"}, tp=2, dp=2)) as engine:
        prompts, params = [random_prompt(20, n) for n in range(8)], {"max_tokens": 90, "seed": 0}
        expected = run(open_engine(folder, **FLAGS), prompts, logprobs=0, **params)
        assert_same_answers(run(engine, prompts, logprobs=0, **params), expected)
        assert engine.load().preemptions > 0


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", {"tp": 4, "dp": 3}, r"dp \(3\) must divide tp \(4\)"),
        ("llama", {"ep": 2}, r"ep \(2\) must divide tp \(1\)"),
        ("llama", {"tp": 0}, "tp must be a positive integer"),
        ("llama", {"tp": None}, "tp must be a positive integer"),
        ("llama", {"tp": 2, "ep": 2}, "need a model with experts"),
        ("mixtral", {"tp": 2, "ep": 2} | OVERLAP, "dp and ep must be above 1"),
        ("mixtral", {"cpu_experts": True}, "on device cuda, not cpu"),
        ("llama", {"tp": 3}, "3 ranks cannot share the model's 4 attention heads"),
        pytest.param("mixtral", {"tp": 4, "ep": 4}, "does not divide 6 experts", marks=slow),
    ],
    ids=str,
)
def test_an_impossible_layout(tmp_path, family, flags, message):
    with pytest.raises(WhimbrelError, match=message):
        open_engine(build(family, tmp_path), **FLAGS | flags)
