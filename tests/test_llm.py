"""The Python interface."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support import toy
from tests.support.serving import until
from whimbrel import LLM, SamplingParams, WhimbrelError

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=4000, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, dtype="float32") as llm:
        yield llm


def texts(results):
    return [output.text for result in results for output in result.outputs]


def test_the_text_and_logprobs_are_those_of_transformers(llm, folder):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0]
    wanted = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).detach()

    params = SamplingParams(temperature=0, max_tokens=12, logprobs=2, prompt_logprobs=0)
    (result,) = llm.chat(HELLO, params)
    (output,) = result.outputs
    assert result.prompt_token_ids + output.token_ids == ids.tolist()
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    first, *rows = result.prompt_logprobs + output.logprobs
    got = [row[token].logprob for row, token in zip(rows, ids.tolist()[1:], strict=True)]
    np.testing.assert_allclose(got, wanted[:, 0], atol=1e-3)
    assert first is None and [it.rank for it in output.logprobs[0].values()] == [1, 2]
    assert output.cumulative_logprob == pytest.approx(sum(got[-12:]))


def test_each_form_of_a_prompt(llm):
    ids = llm.tokenize("Hello")
    forms = ["Hello", ids, np.array(ids), {"prompt": "Hello"}, {"prompt_token_ids": ids}]
    alone = [text for form in forms for text in texts(llm.generate(form, GREEDY))]
    assert len(set(alone)) == 1 and texts(llm.generate(forms, GREEDY)) == alone
    assert llm.generate([]) == []


def test_each_prompt_may_have_its_own_settings(llm):
    several = SamplingParams(n=3, seed=1, max_tokens=5, ignore_eos=True)
    one, three = llm.chat([HELLO, HELLO], [GREEDY, several])
    assert [len(it.token_ids) for it in one.outputs + three.outputs] == [12, 5, 5, 5]
    assert len(set(texts([three]))) == 3 and texts([three]) == texts(llm.chat(HELLO, several))


def test_conversations_may_be_tuples(llm):
    other = ({"role": "user", "content": "Bye"},)
    wanted = texts(llm.chat([HELLO, list(other)], GREEDY))
    assert texts(llm.chat((tuple(HELLO), other), GREEDY)) == wanted and len(set(wanted)) == 2
    assert texts(llm.chat(other, GREEDY)) == wanted[1:]


def test_a_chat_template_by_position_or_by_keyword(folder):
    template = "Q: {{ messages[0].content }}"
    with LLM(folder, template) as first, LLM(folder, chat_template=template) as second:
        assert [llm.chat(HELLO, GREEDY)[0].prompt for llm in (first, second)] == ["Q: Hello"] * 2


def test_a_reply_is_parsed_beside_its_text(tmp_path):
    call = '{"name": "bell", "arguments": {"times": 2}}'
    script = [
        "@",
        "<think>",
        "Hm.",
        "</think>",
        "\n\nRinging.",
        "<tool_call>",
        call,
        "</tool_call>",
    ]
    special = ["<think>", "</think>", "<tool_call>"]
    toy.actor(tmp_path, [script], special=special, template=toy.TEMPLATE + "{# <think> #}@")
    with LLM(tmp_path, threads=1) as llm:
        (result,) = llm.chat(HELLO, tools=[{"type": "function", "function": {"name": "bell"}}])
        (plain,) = llm.generate("@")[0].outputs
    (output,) = result.outputs
    assert (output.text, output.finish_reason) == ("".join(script[1:]), "stop")
    assert (output.reasoning, output.content) == ("Hm.", "Ringing.")
    (parsed,) = output.tool_calls
    assert parsed["id"] and parsed["type"] == "function"
    assert parsed["function"] == {"name": "bell", "arguments": '{"times": 2}'}
    assert (plain.content, plain.reasoning, plain.tool_calls) == (plain.text, None, [])


def test_the_reason_for_stopping(tmp_path):
    with LLM(toy.actor(tmp_path, [["@go", "one", " two", " three"]])) as llm:
        (two,) = llm.tokenize(" two", add_special_tokens=False)
        stops = [{}, {"max_tokens": 1}, {"stop": "e t"}, {"stop_token_ids": [two]}]
        results = llm.generate(["@go"] * 4, [SamplingParams(**stop) for stop in stops])
    assert [(it.text, it.finish_reason, it.stop_reason) for r in results for it in r.outputs] == [
        ("one two three", "stop", None),
        ("one", "length", None),
        ("on", "stop", "e t"),
        ("one", "stop", two),
    ]


def test_a_stream_can_be_left_or_interleaved(llm):
    (wanted,) = texts(llm.chat(HELLO, GREEDY))
    left, kept = llm.stream("Go", SamplingParams(max_tokens=4000)), llm.stream(HELLO, GREEDY)
    next(left)
    first = next(kept)
    assert texts(llm.chat(HELLO, GREEDY)) == [wanted] == [first + "".join(kept)]
    left.close()
    assert not llm._engine.busy


def test_threads_can_share_it(llm):
    prompts = [f"Prompt {index}" for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = [it for each in pool.map(llm.generate, prompts, [GREEDY] * 8) for it in each]
    assert texts(together) == texts(llm.generate(prompts, GREEDY))


def test_a_thread_joins_the_batch_of_another(llm):
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(
            llm.generate, "Go", SamplingParams(n=8, max_tokens=3000, ignore_eos=True)
        )
        until(lambda: llm._engine.load().running)
        streamed = "".join(llm.stream("Hello", GREEDY))
        assert not long.done()
    assert [streamed] == texts(llm.generate("Hello", GREEDY))
    assert {len(output.token_ids) for output in long.result()[0].outputs} == {3000}


def test_it_is_usable_after_ctrl_c(llm):
    wanted = texts(llm.generate("Hello", GREEDY))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        llm.generate("Go", SamplingParams(n=1000, max_tokens=4000, ignore_eos=True))
    assert llm._engine.load().pages_in_use == 0
    assert texts(llm.generate("Hello", GREEDY)) == wanted


@pytest.mark.parametrize(
    ("prompts", "params", "cause"),
    [
        (["fine", [1] * 4096], GREEDY, "4096 tokens.*4096"),
        ([1, 999], GREEDY, "999"),
        ([[]], GREEDY, "empty"),
        ([[1.5]], GREEDY, "token ids"),
        ([[True]], GREEDY, "token ids"),
        (["a", "b"], [GREEDY], "2 prompts"),
        ("a", {"max_tokens": 1}, "SamplingParams"),
    ],
)
def test_a_bad_request_starts_nothing(llm, prompts, params, cause):
    with pytest.raises(WhimbrelError, match=cause):
        llm.generate(prompts, params)
    assert not llm._engine.busy


def test_mistakes_in_using_it(folder):
    with pytest.raises(ValueError, match=r"quantisation.*quantization"):
        LLM(folder, quantisation="int4")
    with LLM(folder) as llm:
        pass
    with pytest.raises(WhimbrelError, match="closed"):
        llm.generate("Hello")


@pytest.mark.parametrize("how", ["closed with a stream half read", "collected"])
def test_the_engine_and_its_thread_are_freed(folder, how):
    threads = set(threading.enumerate())
    llm = LLM(folder, threads=1)
    engine, stream = weakref.ref(llm._engine), llm.stream("Go", ENDLESS)
    next(stream)
    if how == "collected":
        del llm, stream
        gc.collect()
    else:
        llm.close()
        with pytest.raises(WhimbrelError, match="closed"):
            list(stream)
    assert engine() is None and set(threading.enumerate()) <= threads


def test_dummy_weights_need_only_a_config(folder, tmp_path):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    with LLM(tmp_path, load_format="dummy") as llm:
        assert len(llm.generate([1, 2], GREEDY)[0].outputs[0].token_ids) == 12
        with pytest.raises(WhimbrelError, match="tokenizer"):
            llm.generate("Hello")


def test_an_end_token_that_only_the_tokenizer_names(tmp_path):
    config = toy.actor(tmp_path, [["@go", "one"]]) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": None}))
    with LLM(tmp_path) as llm:
        assert llm.generate("@go")[0].outputs[0].finish_reason == "stop"


def test_an_end_token_that_the_model_lacks(tmp_path):
    settings = toy.babbler(tmp_path) / "tokenizer_config.json"
    toy.byte_tokenizer(["<late>"]).save(str(tmp_path / "tokenizer.json"))
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"eos_token": "<late>"}))
    with LLM(tmp_path) as llm:
        assert llm.generate("Go", GREEDY)[0].outputs[0].token_ids


def test_arguments_of_the_wrong_kind(llm):
    with pytest.raises(WhimbrelError, match="must be SamplingParams"):
        llm.stream("Go", {"max_tokens": 5})
    with pytest.raises(WhimbrelError, match="n must be 1"):
        llm.stream("Go", SamplingParams(n=2))
    with pytest.raises(WhimbrelError, match="messages must be a list"):
        llm.chat(HELLO[0])


def test_the_example_runs_without_pytorch():
    example = Path(__file__).parents[1] / "examples" / "offline.py"
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv.pop(1))"
    command = [sys.executable, "-c", code, example, toy.SMOLLM]
    assert "Paris" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_strict_tool_is_enforced(tmp_path):
    """Left alone, this model would ask for a city."""
    script = ["@", "<tool_call>", '{"name": "weather", "arguments": {"city": "Ayr"}}']
    toy.actor(tmp_path, [script], special=["<tool_call>"], template=toy.TEMPLATE + "@")
    days = {"properties": {"days": {"const": 2}}, "required": ["days"]}
    function = {"name": "weather", "parameters": days | {"additionalProperties": False}}

    def arguments(**strict):
        tools = [{"type": "function", "function": function | strict}]
        params = SamplingParams(temperature=0, max_tokens=200)
        (result,) = llm.chat([{"role": "user", "content": "Hi"}], params, tools=tools)
        call = result.outputs[0].text.removeprefix("<tool_call>").removesuffix("</tool_call>")
        return json.loads(call)["arguments"]

    with LLM(tmp_path, threads=1) as llm:
        assert (arguments(), arguments(strict=True)) == ({"city": "Ayr"}, {"days": 2})
