"""Ollama's routes, through its own client."""

import json
import math

import ollama
import pytest

from tests.support.serving import serving
from whimbrel.core.duration import duration

GREEDY = {"temperature": 0, "num_predict": 12}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "bell"}},
]


def user(content):
    return {"role": "user", "content": content}


def parts(call, *arguments, stream, **fields):
    reply = call("m", *arguments, stream=stream, **fields)
    *earlier, last = found = list(reply) if stream else [reply]
    assert last.done and not any(each.done for each in earlier)
    return found


@pytest.mark.parametrize("stream", [False, True])
class TestWholeAndStreamed:
    def test_chat_and_generate_answer_as_openais_routes(self, babbler, stream):
        client, asked = babbler.ollama, [{"role": "system", "content": "Be"}, user("Hi")]
        options = {"seed": 3, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "presence_penalty": 1.0}
        fields = options | {"max_tokens": 12, "repetition_penalty": 1.5}
        options |= {"num_predict": 12, "repeat_penalty": 1.5, "num_ctx": 2048, "num_gpu": 0}
        wanted = babbler.post("/v1/chat/completions", messages=asked, logprobs=True, **fields)
        (choice,) = wanted["choices"]

        got = parts(client.chat, asked, options=options, logprobs=True, stream=stream)
        assert "".join(each.message.content for each in got) == choice["message"]["content"]
        scores = [it.logprob for each in got for it in each.logprobs or ()]
        assert scores == [it["logprob"] for it in choice["logprobs"]["content"]]
        last, prompt_tokens = got[-1], wanted["usage"]["prompt_tokens"]
        assert (last.done_reason, last.eval_count) == ("length", 12)
        assert last.prompt_eval_count == prompt_tokens
        assert 1e4 < last.eval_duration < last.total_duration < 60e9

        got = parts(client.generate, "Hi", system="Be", options=options, stream=stream)
        assert "".join(each.response for each in got) == choice["message"]["content"]
        got = parts(client.generate, "Hi", raw=True, options=options, stream=stream)
        raw = babbler.post("/v1/completions", prompt="Hi", **fields)["choices"][0]["text"]
        assert "".join(each.response for each in got) == raw

    def test_thinking(self, actor, stream):
        got = parts(actor.ollama.chat, [user("@think")], think=True, options=GREEDY, stream=stream)
        assert "".join(each.message.thinking or "" for each in got) == "Two and two."
        assert "".join(each.message.content for each in got) == "It is four."
        got = parts(actor.ollama.generate, "@think", think="low", options=GREEDY, stream=stream)
        assert "".join(each.thinking or "" for each in got) == "Two and two."

    def test_a_round_of_calls(self, actor, stream):
        chat, fields = actor.ollama.chat, {"tools": TOOLS, "options": GREEDY, "stream": stream}
        got = parts(chat, [user("@call")], **fields)
        calls = [call for each in got for call in each.message.tool_calls or ()]
        made = [(call.function.name, call.function.arguments) for call in calls]
        assert made == [("weather", {"city": "Zürich"}), ("bell", {})]
        assert got[-1].done_reason == "stop"
        # The template ends with the last result, so the cue counts only in the order of the calls.
        results = [
            {"role": "tool", "tool_name": "bell", "content": "@result"},
            {"role": "tool", "tool_name": "weather", "content": "Dry"},
        ]
        history = [user("@call"), {"role": "assistant", "tool_calls": calls}, *results]
        got = parts(chat, history, **fields)
        assert "".join(each.message.content for each in got) == "Sunny today."


def test_format(babbler):
    schema = {"type": "string", "enum": ["fig"]}
    assert json.loads(babbler.ollama.generate("m", "Hi", format=schema).response) == "fig"
    reply = babbler.ollama.chat("m", [user("Hi")], format="json", options=GREEDY)
    assert reply.message.content.lstrip().startswith("{")


def test_a_last_assistant_message_is_continued(babbler):
    messages = [user("Hi"), {"role": "assistant", "content": "Well"}]
    reply = babbler.ollama.chat("m", messages, options=GREEDY)
    tokens = babbler.post("/tokenize", messages=messages, continue_final_message=True)
    assert reply.prompt_eval_count == tokens["count"]


def test_no_window_means_no_penalty(babbler):
    def answer(**options):
        options |= {"temperature": 0, "num_predict": 64}
        return babbler.ollama.generate("m", "Hi", options=options).response

    assert answer(repeat_penalty=9, repeat_last_n=0) == answer(repeat_last_n=64)
    assert answer(repeat_penalty=9, repeat_last_n=-1) != answer()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"options": {"mirostat": 2}}, "mirostat is not supported"),
        ({"options": {"typical_p": 0.5}}, "typical_p is not supported"),
        ({"options": {"dry_base": 1}}, "'dry_base' is not supported"),
        ({"options": {"repeat_last_n": 8, "repeat_penalty": 2}}, "repeat_last_n is not"),
        ({"options": {"repeat_penalty": -1}}, "repeat_penalty takes"),
        ({"options": {"stop": ["a"] * 65}}, "options: stop"),
        ({"context": [1]}, "context is not supported"),
        ({"template": "{{ .Prompt }}"}, "template is not supported"),
        ({"raw": True, "system": "Be"}, "system needs a chat template"),
        ({"think": True}, "does not support thinking"),
        ({"images": [b"png"]}, "'image' is not supported"),
        ({"keep_alive": "soon"}, "keep_alive takes"),
        ({"prompt": "a" * 5000}, "maximum context length"),
    ],
)
def test_what_we_lack_is_refused_by_name(babbler, fields, words):
    with pytest.raises(ollama.ResponseError, match=words) as caught:
        babbler.ollama.generate(**{"model": "m", "prompt": "Hi"} | fields)
    assert caught.value.status_code == 400 and isinstance(caught.value.error, str)


def test_the_lists(babbler, actor, babbler_folder):
    (listed,) = babbler.ollama.list().models
    size = (babbler_folder / "model.safetensors").stat().st_size
    assert (listed.model, listed.details.family) == ("m", "llama") and 0 < listed.size <= size
    assert babbler.ollama.show("m:latest").capabilities == ["completion", "tools"]
    assert "thinking" in actor.ollama.show("m").capabilities
    with pytest.raises(ollama.ResponseError, match="'absent' is not served") as caught:
        babbler.ollama.show("absent")
    assert caught.value.status_code == 404


def test_one_model_stays_loaded(babbler):
    assert babbler.ollama.generate("m:latest", keep_alive=0).done_reason == "load"
    babbler.ollama.chat("m", [user("Hi")], options=GREEDY, keep_alive=0)
    (running,) = babbler.ollama.ps().models
    assert (running.model, running.context_length, running.size_vram) == ("m", 4096, 0)


def test_it_streams_lines_unless_told_not_to(babbler):
    body = {"prompt": "Hi", "options": GREEDY}
    reply = babbler.call("/api/generate", body)
    assert reply.getheader("content-type") == "application/x-ndjson"
    assert [json.loads(line)["done"] for line in reply.data.splitlines()][-2:] == [False, True]
    assert babbler.call("/api/generate", body, {"origin": "http://other.invalid"}).status == 403


@pytest.mark.slow
def test_the_key_and_an_error_in_a_stream(babbler_folder):
    with serving(babbler_folder, "--api-key=sesame", "--drain-timeout=0") as server:
        with pytest.raises(ollama.ResponseError, match=r"^the API key is missing"):
            server.ollama.list()
        client = server.ollama_with(headers={"authorization": "Bearer sesame"})
        stream = client.generate(
            "m", "Hi", format={"pattern": "^a{3000}$", "type": "string"}, stream=True
        )
        next(stream)
        server.process.terminate()
        with pytest.raises(ollama.ResponseError, match="shutting down"):
            list(stream)


def test_durations():
    given = {
        "5m": 300,
        "1h30m": 5400,
        "1.5s": 1.5,
        "250ms": 0.25,
        "0": 0,
        "-0s": 0,
        "7": 7,
        2.5: 2.5,
    }
    assert {text: duration(text) for text in given} == given
    assert duration(-1) == duration("-1m") == math.inf
    for text in "", "m", "5d", "5 m", "nan":
        with pytest.raises(ValueError, match="such as 5m"):
            duration(text)
