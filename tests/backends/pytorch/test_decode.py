"""What a decode step launches, how often it waits for the device, and its replay from graphs."""

import itertools
from functools import partial

import pytest

from tests.backends.pytorch.watching import Graph, Launches, aten
from tests.support.engine import assert_same_answers, open_engine, random_prompt, run
from tests.support.latent import batch_for
from tests.support.tiny import save, tiny_model
from whimbrel.backends.pytorch import TorchBackend, steps
from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams

start = partial(open_engine, device="torch:cpu", dtype="float32", max_total_tokens=4096)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def one_decode(monkeypatch):
    def one_decode(folder, requests, flags=(), **params):
        """The launches of a step in which `requests` of different lengths all decode."""
        engine = start(folder, **dict(flags))
        for id in range(requests):
            prompt = random_prompt(3 + id % 9, id)
            engine.add(Request(id, prompt, SamplingParams(max_tokens=9, ignore_eos=True, **params)))
        for _ in range(2):
            engine.step()
        with Launches(monkeypatch) as launches:
            assert len(engine.step()) == requests
        monkeypatch.undo()
        return launches

    return one_decode


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v32", "qwen3_next", "nemotron_h"])
def test_no_op_is_launched_for_each_request(one_decode, tmp_path, family):
    save(tiny_model(family), tmp_path)
    few, many = (one_decode(tmp_path, count, top_p=0.9) for count in (5, 40))
    assert few.ops == many.ops
    # The longest request's length, and which stages the sampler needs.
    assert few.reads == many.reads <= 2 + (family == "gpt_oss")


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("requests", [1, 40])
def test_no_op_is_launched_for_each_expert(one_decode, tmp_path, requests, quantization):
    def launches(experts):
        model = tiny_model("qwen3_moe", num_experts=experts, num_experts_per_tok=2)
        return one_decode(
            save(model, tmp_path / str(experts)), requests, {"quantization": quantization}
        )

    few, many = launches(8), launches(24)
    assert few.ops == many.ops and few.reads == many.reads == 2


def test_the_sampler_skips_what_no_request_needs(one_decode, tmp_path):
    save(tiny_model("llama"), tmp_path)
    filters = {"min_p": 0.1}, {"top_p": 0.9}, {"top_k": 2}
    settings = {"temperature": 0, "top_k": 2}, {}, *filters
    launched = [one_decode(tmp_path, 4, **each).ops for each in settings]
    assert [aten.log.default in ops for ops in launched] == [False] + [True] * 4
    assert [aten.sort.default in ops for ops in launched] == [False] * 2 + [True] * 3


def test_what_layers_share_lasts_for_one_step():
    ops, numbers = TorchBackend("float32", "cpu"), itertools.count()
    batch = batch_for(ops, [(3, 1)])
    step = ops.record(lambda: [ops.attention.once(batch, key, numbers.__next__) for key in "aab"])
    assert [step(), step()] == [[0, 0, 1], [2, 2, 3]]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {}),
        ("llama", {"speculative_topk": 2}),
        ("qwen3_next", {}),
        slow("gpt_oss", {"kv_cache_dtype": "fp8", "quantization": "int4"}),
        slow("gemma3_text", {"speculative_topk": 2}),
        slow("qwen3_next", {"speculative_topk": 1}),
        slow("deepseek_v32", {"speculative_topk": 2}),
        slow("deepseek_v4", {}),
        slow("gemma4_text", {}),
        slow("llama4_text", {}),
        slow("nemotron_h", {}),
    ],
    ids=str,
)
def test_graphs_give_the_answers_of_eager_steps(monkeypatch, tmp_path, family, flags):
    """Requests outgrow the bounds of their graphs, and the second round reuses those."""
    save(tiny_model(family), tmp_path)
    if "speculative_topk" in flags:
        flags = flags | {"speculative": tmp_path, "speculative_steps": 2}
        flags["speculative_adaptive"] = False

    def answers():
        engine, params = start(tmp_path, **flags), {"max_tokens": 14, "logprobs": 1, "seed": 0}
        return [
            answer
            for seed, more in enumerate([{"temperature": 0}, {"top_k": 3, "presence_penalty": 1}])
            for answer in run(
                engine, [random_prompt(n, seed) for n in (2, 26, 9)], **params, **more
            )
        ]

    expected = answers()
    Graph.install(monkeypatch)
    monkeypatch.setattr(steps, "_LEAST_KEYS", 16)
    assert_same_answers(answers(), expected)
    assert Graph.replays > 20
