"""The flags that set a server's defaults, bound its memory, or state what the model must be."""

import json
from types import SimpleNamespace

import pytest

from tests.support import toy
from whimbrel import LLM, SamplingParams
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import EngineSettings
from whimbrel.frontend.processor import InputProcessor
from whimbrel.loader import loading
from whimbrel.loader.device import withheld_memory
from whimbrel.loader.support import check_config
from whimbrel.ops.host import HostBackend
from whimbrel.text.chat import Chat


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("babbler")
    toy.babbler(folder)
    (folder / "generation_config.json").write_text('{"do_sample": false, "top_k": 5}')
    return folder


def processor(model, template=None, **flags):
    return InputProcessor(open_checkpoint(str(model)), template, EngineSettings(**flags))


def test_the_seed_repeats_a_run_and_gives_each_request_its_own_draw(model):
    def answers(seed):
        params = [SamplingParams(temperature=5, seed=own) for own in (None, None, 7)]
        with LLM(model, seed=seed, threads=1) as llm:
            return [each.outputs[0].token_ids for each in llm.generate(["a"] * 3, params)]

    first, again, other = answers(0), answers(0), answers(1)
    assert first == again and first[0] != first[1]
    assert first[0] != other[0] and first[2] == other[2]


def test_sampling_defaults_are_dropped_or_overridden(model):
    assert processor(model, generation_config="vllm").defaults == {}
    changed = processor(model, override_generation_config={"temperature": 0.5, "max_new_tokens": 3})
    assert changed.defaults == {"temperature": 0.5, "top_k": 5, "max_tokens": None}
    assert changed.prompt("a", 100).max_tokens == 3


def test_template_variables_of_a_request_win_over_the_defaults(model):
    template = "{{ a }}{{ b }}{{ messages[-1].content }}"
    own = processor(model, template, default_chat_template_kwargs={"a": 1, "b": 2})
    chat = Chat(messages=[{"role": "user", "content": "x"}], variables={"b": 3})
    assert own.chat(chat, 100).text == "13x"


@pytest.mark.parametrize(
    ("flag", "hint"),
    [("require_tool_format", "<tool_call>"), ("require_reasoning_format", "<think>")],
)
def test_a_required_format_must_be_in_the_template(model, flag, hint):
    template = "{{ messages[-1].content }}"
    processor(model, f"{template}{{# {hint} #}}", **{flag: True})
    with pytest.raises(SettingsError, match="no known format"):
        processor(model, template, **{flag: True})


def test_a_stored_format_must_match(model):
    config = json.loads((model / "config.json").read_text())
    settings = EngineSettings(require_quantization="awq")
    check_config(config | {"quantization_config": {"quant_method": "AWQ"}}, settings)
    for other in {}, {"quantization_config": {"quant_method": "gptq"}}:
        with pytest.raises(SettingsError, match="quantization awq"):
            check_config(config | other, settings)


def test_a_16_bit_cache_type_must_be_the_one_that_the_model_runs_in(tmp_path):
    toy.babbler(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "float16"}))
    for flags in {}, {"dtype": "float32"}:
        with pytest.raises(SettingsError, match=r"kv_cache_dtype .* asks for bfloat16"):
            LLM(tmp_path, threads=1, kv_cache_dtype="bfloat16", **flags)
    LLM(tmp_path, threads=1, kv_cache_dtype="float16").close()
    LLM(tmp_path, threads=1, kv_cache_dtype="bfloat16", dtype="bfloat16").close()


@pytest.mark.parametrize(("free", "withheld"), [(100, 40), (70, 10), (50, 0)])
def test_a_share_of_the_gpu_is_one_of_its_whole_memory(free, withheld):
    ops = SimpleNamespace(name="cuda", gpu=SimpleNamespace(memory=100), free_memory=lambda: free)
    assert withheld_memory(EngineSettings(gpu_memory_utilization=0.6), ops) == withheld


def test_the_cache_keeps_within_the_memory_that_it_is_given(model, monkeypatch):
    def context(**flags):
        with LLM(model, threads=1, gpu_memory_utilization=0.5, **flags) as llm:
            return llm.max_model_len

    small = context(kv_cache_memory_bytes=2**18)
    assert small < context(kv_cache_memory_bytes=2**19) < context() == 4096
    with pytest.raises(SettingsError, match="raise kv_cache_memory_bytes"):
        context(kv_cache_memory_bytes=2**18, max_model_len=4096)
    monkeypatch.setattr(HostBackend, "cache_memory", lambda *_: 2**30)
    monkeypatch.setattr(loading, "withheld_memory", lambda *_: 2**30 - 2**18)
    assert context() == small
