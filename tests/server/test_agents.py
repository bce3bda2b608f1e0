"""Reasoning and tool calls through each API's official client, from a model with a script."""

import json
import os
import signal
from contextlib import closing

import anthropic
import openai
import pytest

from whimbrel.server.response_store import ResponseStore

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTIONS = [{"name": "weather", "parameters": CITY}, {"name": "bell", "parameters": {}}]
CALLS = [("weather", {"city": "Zürich"}), ("bell", {})]


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(params=["whole", "streamed"])
def streams(request):
    return request.param == "streamed"


class TestChat:
    @pytest.fixture
    def ask(self, actor, streams):
        def run(*messages, **fields):
            tools = [{"type": "function", "function": each} for each in FUNCTIONS]
            fields = {"model": "m", "messages": messages, "tools": tools} | fields
            if not streams:
                return actor.openai.chat.completions.create(**fields).choices[0]
            with actor.openai.chat.completions.stream(**fields) as stream:
                return stream.get_final_completion().choices[0]

        return run

    def test_reasoning(self, ask):
        message = ask(user("@think")).message
        assert (message.reasoning_content, message.content) == ("Two and two.", "It is four.")

    def test_a_round_of_calls(self, ask):
        choice = ask(user("@call"))
        calls = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
        assert [(it.function.name, json.loads(it.function.arguments)) for it in calls] == CALLS
        assert len({call.id for call in calls}) == 2
        results = [{"role": "tool", "tool_call_id": it.id, "content": "@result"} for it in calls]
        assert ask(user("@call"), choice.message, *results).message.content == "Sunny today."

    def test_a_stop_string_spares_reasoning(self, ask):
        message = ask(user("@think"), stop=["two", " four"]).message
        assert (message.reasoning_content, message.content) == ("Two and two.", "It is")

    def test_calls_can_be_limited(self, ask):
        assert len(ask(user("@call"), parallel_tool_calls=False).message.tool_calls) == 1
        choice = ask(user("@call"), tool_choice="none")
        assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")

    def test_a_grammar_waits_for_the_end_of_reasoning(self, ask):
        opening = {"role": "system", "content": "<think>"}
        fields = {"tool_choice": "none", "extra_body": {"guided_choice": ["4"]}}
        message = ask(user("Well?"), opening, **fields).message
        assert (message.reasoning_content, message.content) == ("Two and two.", "4")

    def test_a_grammar_gives_way_to_a_call(self, ask):
        message = ask(user(" look."), extra_body={"guided_choice": ["4"]}).message
        assert [call.function.name for call in message.tool_calls] == ["weather", "bell"]


class TestResponses:
    @pytest.fixture
    def ask(self, actor, streams):
        def run(given, **fields):
            tools = [{"type": "function", **each} for each in FUNCTIONS]
            fields = {"model": "m", "input": given, "tools": tools} | fields
            if not streams:
                return actor.openai.responses.create(**fields)
            with actor.openai.responses.stream(**fields) as stream:
                events = list(stream)
            response = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert events[0].type == "response.created"
            assert events[-1].type == f"response.{response.status}"
            done = [it.item.id for it in events if it.type == "response.output_item.done"]
            assert done == [item.id for item in response.output]
            texts = [it.delta for it in events if it.type == "response.output_text.delta"]
            assert "".join(texts) == response.output_text
            return response

        return run

    def test_reasoning(self, ask):
        response = ask("@think")
        assert response.output[0].content[0].text == "Two and two."
        assert (response.output_text, response.status) == ("It is four.", "completed")
        openai.types.responses.Response.model_validate(response.to_dict(warnings=False))

    def test_a_round_of_calls(self, ask):
        said, *calls = ask("@call").output
        assert said.content[0].text == "Let me look."
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        result = {"type": "function_call_output", "output": "@result"}
        results = [result | {"call_id": call.call_id} for call in calls]
        assert ask([user("@call"), said, *calls, *results]).output_text == "Sunny today."

    def test_a_stored_response_gives_the_prompt_of_its_whole_history(self, ask):
        first = ask("@call", instructions="For this turn alone.")
        result = {"type": "function_call_output", "output": "@result"}
        results = [result | {"call_id": call.call_id} for call in first.output[1:]]
        second = ask(results, previous_response_id=first.id)
        third = ask("@think", previous_response_id=second.id)
        whole = ask([user("@call"), *first.output, *results, *second.output, user("@think")])
        assert (second.output_text, third.previous_response_id) == ("Sunny today.", second.id)
        assert third.usage.input_tokens == whole.usage.input_tokens

    def test_store_false_keeps_nothing(self, ask):
        with pytest.raises(openai.BadRequestError) as refusal:
            ask("@think", previous_response_id=ask("@think", store=False).id)
        assert refusal.value.code == "previous_response_not_found"

    def test_a_tool_in_a_namespace(self, ask):
        members = [{"type": "function", "name": "spawn"}]
        space = {"type": "namespace", "name": "team", "description": "", "tools": members}
        (call,) = ask("@spawn", tools=[space]).output
        assert (call.namespace, call.name) == ("team", "spawn")

    def test_a_custom_tool_takes_text(self, ask):
        tools = [{"type": "web_search"}, {"type": "custom", "name": "patch"}]
        (call,) = ask("@patch", tools=tools).output
        assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "-a\n+b")
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "@result"}
        assert ask([user("@patch"), call, result], tools=tools).output_text == "Sunny today."

    def test_a_cut_answer_says_so(self, ask):
        response = ask("@loop", max_output_tokens=2)
        assert (response.output_text, response.status) == (" and on and on", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"

    def test_a_call_can_be_forced(self, ask):
        choice = {"type": "function", "name": "bell"}
        (call,) = ask("@result", tool_choice=choice, reasoning={"effort": "none"}).output
        assert (call.name, call.arguments) == ("bell", "{}")

    @pytest.mark.parametrize(
        "fields",
        [
            {"max_output_tokens": 10**6},
            {"previous_response_id": "resp_1"},
            {"tools": [{"type": "namespace", "tools": []}]},
        ],
    )
    def test_refusals_name_the_field(self, ask, fields):
        with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
            ask("Hello", **fields)


class TestMessages:
    @pytest.fixture
    def ask(self, actor, streams):
        def run(*messages, **fields):
            tools = [{"name": it["name"], "input_schema": it["parameters"]} for it in FUNCTIONS]
            fields = {"model": "m", "messages": messages, "tools": tools, "max_tokens": 99} | fields
            if not streams:
                return actor.anthropic.messages.create(**fields)
            with actor.anthropic.messages.stream(**fields) as stream:
                return stream.get_final_message()

        return run

    def test_reasoning(self, ask):
        message = ask(user("@think"), thinking={"type": "enabled", "budget_tokens": 1024})
        thought, said = message.content
        assert (thought.thinking, said.text) == ("Two and two.", "It is four.")
        assert (message.stop_reason, message.usage.output_tokens) == ("end_turn", 7)

    def test_a_round_of_calls(self, ask):
        message = ask(user("@call"))
        said, *calls = message.content
        assert (said.text, message.stop_reason) == ("Let me look.", "tool_use")
        assert [(call.name, call.input) for call in calls] == CALLS
        results = [
            {"type": "tool_result", "tool_use_id": it.id, "content": "@result"} for it in calls
        ]
        turn = {"role": "assistant", "content": message.content}
        assert ask(user("@call"), turn, user(results)).content[0].text == "Sunny today."

    def test_stop_reasons(self, ask):
        assert ask(user("@loop"), max_tokens=3).stop_reason == "max_tokens"
        message = ask(user("@loop"), stop_sequences=["n an"])
        assert message.content[0].text == " and o"
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "n an")

    def test_a_call_can_be_forced(self, ask):
        choice = {"type": "tool", "name": "bell"}
        (call,) = ask(user("@result"), tool_choice=choice, thinking={"type": "disabled"}).content
        assert (call.name, call.input) == ("bell", {})

    def test_a_last_turn_of_the_assistant_is_continued(self, ask):
        message = ask(user("Well?"), {"role": "assistant", "content": "Sunny"})
        assert message.content[0].text == " today."

    def test_refusals_have_anthropics_shape(self, ask):
        with pytest.raises(anthropic.BadRequestError, match="image") as refusal:
            ask(user([{"type": "image", "source": {}}]))
        assert refusal.value.body["type"] == "error"
        assert refusal.value.body["error"]["type"] == "invalid_request_error"


STRICT = {
    "name": "weather",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {"days": {"enum": [1, 2]}},
        "required": ["days"],
        "additionalProperties": False,
    },
}


def test_a_call_that_the_model_chooses_is_strict_on_every_route(actor):
    """Left alone, this model would ask for a city."""
    fields = {"model": "m", "seed": 0, "temperature": 0}
    tools = [{"type": "function", "function": STRICT}]
    chat = actor.post("/v1/chat/completions", messages=[user("@call")], tools=tools, **fields)
    tools = [{"type": "function", **STRICT}]
    response = actor.post("/v1/responses", input="@call", tools=tools, **fields)
    tools = [{"name": "weather", "strict": True, "input_schema": STRICT["parameters"]}]
    message = actor.post("/v1/messages", messages=[user("@call")], tools=tools, **fields)
    said = chat["choices"][0]["message"]
    assert said["content"] == "Let me look."
    for arguments in (
        json.loads(said["tool_calls"][0]["function"]["arguments"]),
        json.loads(response["output"][1]["arguments"]),
        message["content"][1]["input"],
    ):
        assert arguments in ({"days": 1}, {"days": 2})


def test_what_the_other_apis_say_reaches_the_prompt(babbler):
    def size(system="", **flag):
        use = {"type": "tool_use", "id": "a", "name": "bell", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": "3", **flag}
        turns = [user("Go."), {"role": "assistant", "content": [use]}, user([result])]
        system = [{"type": "text", "text": text} for text in ("A", system) if text]
        return babbler.post("/v1/messages/count_tokens", system=system, messages=turns)

    assert size(is_error=False) == size() != size(is_error=True)
    assert size("x-anthropic-billing-header: cch=1;\nBe brief.") == size("Be brief.")


def test_a_thinking_budget_on_every_route(actor):
    fields = {"messages": [user("@think")], "thinking_token_budget": 1}
    chat = actor.post("/v1/chat/completions", **fields)["choices"][0]["message"]
    assert (chat["reasoning"], chat["content"]) == ("Two and", "It is four.")
    thinking = {"type": "enabled", "budget_tokens": 1}
    thought, said = actor.post("/v1/messages", messages=[user("@think")], thinking=thinking)[
        "content"
    ]
    assert (thought["thinking"], said["text"]) == ("Two and", "It is four.")
    (item,) = actor.post("/v1/responses", input="@think", thinking_token_budget=0)["output"]
    assert item["content"][0]["text"] == "It is four."


@pytest.mark.parametrize(
    "keywords",
    [{"uniqueItems": True}, {"items": {"type": "string", "pattern": r"^(?!\.)\w+$"}}],
    ids=["a set", "look-ahead"],
)
def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(actor, keywords):
    schema = {"type": "object", "properties": {"it": {"type": "array", **keywords}}}
    for strict, status in ((False, 200), (True, 400)):
        held, turns = {"schema": schema, "strict": strict}, [user("@result")]
        form = {"type": "json_schema", "json_schema": held}
        tool = {"name": "save", "input_schema": schema, "strict": strict}
        forced = {"tools": [tool], "tool_choice": {"type": "any"}}
        for path, body in {
            "chat/completions": {"messages": turns, "response_format": form, "max_tokens": 1},
            "responses": {"input": turns, "text": {"format": {"type": "json_schema", **held}}},
            "messages": {"messages": turns, "max_tokens": 1, **forced},
        }.items():
            limit = {"max_output_tokens": 1} if path == "responses" else {}
            assert actor.call(f"/v1/{path}", body | limit).status == status


def test_the_store_drops_the_least_recently_used():
    store = ResponseStore(max_responses=2, max_bytes=10)
    for id in "abc":
        store.put(id, (b"1", b"2"))
        store.get("a")
    assert [id for id in "abc" if store.get(id)] == ["a", "c"]
    store.put("d", (b"123456789",))
    assert [id for id in "acd" if store.get(id)] == ["d"]


def test_max_tokens_on_messages_is_a_ceiling(babbler):
    fields = {"messages": [user("x" * 4000)], "max_tokens": 32_000, "ignore_eos": True}
    message = babbler.post("/v1/messages", **fields)
    assert (message["stop_reason"], sum(message["usage"].values())) == ("max_tokens", 4096)


@pytest.mark.parametrize("size", [5000, 10**6], ids=["counted", "too long to count"])
def test_a_long_prompt_gets_the_words_of_each_api(babbler, size):
    turns = [user("x" * size)]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: ") as refusal:
        babbler.anthropic.messages.create(model="m", messages=turns, max_tokens=9)
    if size == 5000:
        count = babbler.post("/tokenize", messages=turns)["count"]
        assert refusal.value.body["error"]["message"].endswith(f"{count} tokens > 4096 maximum")
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096") as refusal:
        babbler.openai.chat.completions.create(model="m", messages=turns)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="exceeds the context window") as refusal:
        babbler.openai.responses.create(model="m", input=turns)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.slow
def test_a_waiting_stream_gets_events(actor):
    os.kill(actor.engine_pid, signal.SIGSTOP)
    try:
        fields = {"model": "m", "timeout": 15}
        messages = {"messages": [user("@think")], "stream": True}
        with (
            closing(actor.send("/v1/messages", messages)) as waiting,
            actor.openai.responses.stream(input="@think", **fields) as stream,
        ):
            kinds = [next(stream).type.removeprefix("response.") for _ in range(3)]
            assert kinds == ["created", "in_progress", "in_progress"]
            assert waiting.getresponse().readline() == b"event: ping\n"
            os.kill(actor.engine_pid, signal.SIGCONT)
            assert "response.created" not in [event.type for event in stream]
            assert stream.get_final_response().output_text == "It is four."
    finally:
        os.kill(actor.engine_pid, signal.SIGCONT)


def prompt_size(server, path, **fields):
    limit = "max_output_tokens" if path == "responses" else "max_tokens"
    usage = server.post(f"/v1/{path}", **fields, **{limit: 1})["usage"]
    keys = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    return sum(usage.get(key, 0) for key in keys)


@pytest.mark.parametrize("path", ["responses", "messages", "chat/completions"])
def test_a_hosted_tool_is_left_out_with_one_warning(babbler, path):
    key = "input" if path == "responses" else "messages"
    tools, given = [{"type": f"search_{path}", "name": "search"}], {key: [user("Hello")]}
    sizes = {prompt_size(babbler, path, tools=it, **given) for it in (tools, tools, [])}
    assert len(sizes) == 1
    assert babbler.log.count(f"'search_{path}' cannot run here") == 1


def test_an_image_in_a_result_becomes_a_line_on_every_route(babbler):
    def chat(*parts):
        result = {"role": "tool", "tool_call_id": "a", "content": parts}
        return prompt_size(babbler, "chat/completions", messages=[user("Look."), result])

    text = {"type": "text", "text": "A dot."}
    line = {"type": "text", "text": "[An image was left out: this model reads only text.]"}
    output = {"type": "function_call_output", "call_id": "a"}
    output["output"] = [text, {"type": "input_image"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text, {"type": "image"}]}
    assert {chat(text, line)} == {
        chat(text, {"type": "image_url"}),
        prompt_size(babbler, "responses", input=[user("Look."), output]),
        prompt_size(babbler, "messages", messages=[user("Look."), user([result])]),
    }


def test_every_route_makes_the_same_prompt(babbler):
    turns = [{"role": "system", "content": "Be brief.\nBe kind."}, user("Hello")]
    blocks = [{"type": "text", "text": text} for text in ("Be brief.", "Be kind.")]
    ids = babbler.post("/tokenize", messages=turns)["tokens"]
    assert babbler.post("/detokenize", tokens=ids)["prompt"].count("<s>") == 1

    greedy = {"model": "m", "extra_body": {"temperature": 0}}
    chat = babbler.openai.chat.completions.create(messages=turns, max_tokens=9, **greedy)
    response = babbler.openai.responses.create(
        instructions=turns[0]["content"], input="Hello", max_output_tokens=9, **greedy
    )
    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=12345;"}
    given = {"system": [billing, *blocks], "messages": turns[1:]}
    message = babbler.anthropic.messages.create(max_tokens=9, **given, **greedy)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert message.usage.cache_read_input_tokens > 0
    assert {len(ids)} == {
        chat.usage.prompt_tokens,
        response.usage.input_tokens,
        message.usage.input_tokens + message.usage.cache_read_input_tokens,
        babbler.anthropic.messages.count_tokens(model="m", **given).input_tokens,
    }
