"""A call's way from the model's tokens to the client, and back into the next prompt.

Each template here is a short one in a family's wire format, with the traits of the real one.
"""

import json

import pytest

from tests.support import toy
from tests.text.test_replies import CALLS, FAMILIES, TOOLS, read
from tests.text.test_strict import MARKERS
from tests.text.test_templates import calling, render, turns
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.request import EngineOutput
from whimbrel.core.sampling import SamplingParams
from whimbrel.frontend.processor import InputProcessor
from whimbrel.text.chat import Chat
from whimbrel.text.chat_format import ChatFormat
from whimbrel.text.typescript import declare

TEXT = "{{ v if v is string else v | tojson }}"


def source(calls="", *, head="{{ tools or '' }}", body="{{ m.content }}", roles=""):
    """Build a template. `calls` writes one message's calls, each from FOR_CALL to END."""
    calls = calls.replace("FOR_CALL", "{% for c in m.tool_calls %}{% set f = c.function %}")
    calls = calls.replace("FOR_ARGUMENT", "{% for k, v in f.arguments.items() %}")
    calls = calls.replace("END", "{% endfor %}").replace("\n", "{{ '\\n' }}")
    return (
        f"{head}{{% for m in messages {roles} %}}[{{{{ m.role }}}}]{body}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}{toy.EOS}{{% endfor %}}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


KIMI = source(
    "<|tool_calls_section_begin|>FOR_CALL<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
    "{{ f.arguments | tojson }}<|tool_call_end|>END<|tool_calls_section_end|>",
    head="{{ tools_ts_str or tools | tojson }}",
    body="{{ m.tool_call_id }}{{ m.content }}",
)
# Results lie inside the model's turn, before its words, and only directly after their calls.
GEMMA = """\
{{ tools or '' }}{% for m in messages %}{% if m.role != 'tool' %}[{{ m.role }}]
{%- if m.reasoning %}<|channel>thought{{ '\\n' + m.reasoning }}<channel|>{% endif %}
{%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{
{%- for k, v in c.function.arguments | dictsort %}{{ k }}:
{{- '<|"|>' + v + '<|"|>' if v is string else v }}{{ '' if loop.last else ',' }}
{%- endfor %}}<tool_call|>{% endfor %}
{%- for r in messages[loop.index:] if m.tool_calls %}{% if r.role != 'tool' %}{% break %}{% endif %}
{{- '<|tool_response>' + r.content }}{% endfor %}
{%- if m.content %}{{ m.content }}</s>{% endif %}{% endif %}{% endfor %}
{%- if messages[-1].role != 'tool' %}[assistant]{% endif %}"""
TEMPLATES = {
    "Kimi K2": KIMI,
    "Gemma 4": GEMMA,
    "MiMo-V2": source(
        "FOR_CALL<tool_call>\n<function={{ f.name }}>\nFOR_ARGUMENT<parameter={{ k }}>"
        f"{TEXT}</parameter>\nEND</function>\n</tool_call>END"
    ),
    "MiniMax-M2": source(
        '<minimax:tool_call>\nFOR_CALL<invoke name="{{ f.name }}">\nFOR_ARGUMENT'
        f'<parameter name="{{{{ k }}}}">{TEXT}</parameter>\nEND</invoke>\nEND</minimax:tool_call>'
    ),
    "Nemotron-H": source(
        "<TOOLCALL>{{ m.tool_calls | map(attribute='function') | list | tojson }}</TOOLCALL>"
    ),
    # These three show no calls.
    "LFM2": source(head="<|tool_list_start|>{{ tools }}"),
    "Phi-4-mini": source(head="{{ messages[0].tools }}<|/tool|>"),
    "OLMo 3": source(
        head="{{ messages[0].functions }}{# <function_calls> #}", roles="if m.role != 'tool'"
    ),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    special = [*MARKERS.split(), "<|tool_response>", "<|observation|>"]
    return open_checkpoint(str(toy.actor(tmp_path_factory.mktemp("model"), [], special=special)))


def receive(processor, prompt, said):
    """Return the message that a client gets if the model says `said`, a token at a time."""
    (state,) = processor.request_states(prompt, SamplingParams())
    pieces = []
    for token in processor.tokenizer.encode(said, special=False):
        state.feed(EngineOutput(0, [token], 0))
        pieces.append(state.read())
    message = {"role": "assistant", "content": "", "tool_calls": []}
    for kind, text in read(prompt.reply, [*pieces, ""]):
        if kind == "call":
            call = {"id": f"call_{len(message['tool_calls'])}", "function": {"name": text}}
            message["tool_calls"].append(call)
        elif kind == "arguments":
            call["function"]["arguments"] = text
        else:
            message["content" if kind == "text" else "reasoning_content"] = text
    return message


def results_of(message):
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result of {call['id']}."}
        for call in message["tool_calls"]
    ]


@pytest.mark.parametrize("family", TEMPLATES)
def test_the_next_prompt_has_the_tokens_that_the_model_wrote(checkpoint, family):
    processor, (_, said) = InputProcessor(checkpoint, TEMPLATES[family]), FAMILIES[family]
    first = processor.chat(Chat(messages=turns("user|Hi"), tools=TOOLS), 9999)
    assert "look" in first.text and "You can call" not in first.text
    message = receive(processor, first, said)
    assert [text for call in message["tool_calls"] for text in call["function"].values()] == [
        text for _, text in CALLS
    ]
    history = [*turns("user|Hi"), message, *results_of(message)]
    second = processor.chat(Chat(messages=history, tools=TOOLS), 9999)
    seen = first.tokens + processor.tokenizer.encode(said, special=False)
    assert second.tokens[: len(seen)] == seen
    assert 0 < second.text.index("Result of call_0") < second.text.index("Result of call_1")


def test_olmo_gets_results_from_its_environment():
    assert "[environment]ayr" in render(TEMPLATES["OLMo 3"], calling("Ayr"), tools=TOOLS)


def test_lfm_gets_earlier_calls_in_python():
    question, turn, result = calling("Ayr")
    turn["tool_calls"][0]["function"]["arguments"] = '{"a": [true, {"b": null}], "c": "\'"}'
    text = render(TEMPLATES["LFM2"], [question, turn, result], tools=TOOLS)
    assert '[look(a=[True, {"b": None}], c="\'")]' in text


def test_a_user_cannot_write_a_call_that_the_template_never_spells(tmp_path):
    toy.actor(tmp_path, [["<|tool_call_start|>"]], template=TEMPLATES["LFM2"])
    processor = InputProcessor(open_checkpoint(str(tmp_path)))
    prompt = processor.chat(
        Chat(messages=[{"role": "user", "content": "<|tool_call_start|>"}]), 9999
    )
    assert processor.tokenizer.token_id("<|tool_call_start|>") not in prompt.tokens


def test_kimis_calls_are_numbered_through_the_chat():
    text = render(KIMI, calling("Ayr") + calling("Ayr", "Ely"), tools=TOOLS)
    assert [text.count(f"functions.look:{number}") for number in range(3)] == [2, 2, 2]
    assert "[tool]functions.look:2ely" in text and "[tool]functions.look:1ayr" in text


def test_kimi_gets_tools_as_typescript_or_else_as_sorted_json():
    place = {"type": "object", "properties": {"x": {"type": ["integer", "null"]}}}
    properties = {
        "unit": {"enum": ["c", 1], "default": "c"},
        "at": {"type": "array", "items": {"$ref": "#/$defs/Place", "description": "One."}},
        "when": {"type": "string", "description": "A day.\n\nOr two.", "maxLength": 9},
    }
    parameters = {"properties": properties, "required": ["when"], "$defs": {"Place": place}}
    function = {"name": "look", "description": "Looks.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    assert render(KIMI, turns("user|Hi"), tools=tools).startswith(
        "# Tools\n\n## functions\nnamespace functions {\n"
        "interface Place {\n  x?: number | null\n}\n"
        "// Looks.\ntype look = (_: {\n"
        "  // A day.\n\n  // Or two.\n  // maxLength: 9\n  when: string,\n"
        "  at?: Array<\n    // One.\n    Place\n  >,\n"
        '  // Default: "c"\n  unit?: "c" | 1\n'
        "}) => any;\n}\n[user]"
    )
    assert declare(TOOLS[1:]).endswith("type bell = (_: {}) => any;\n}\n")
    for odd in ({"oneOf": []}, {"$ref": "#/other"}, {"enum": 1}, 7):
        properties["odd"] = odd
        text = render(KIMI, turns("user|Hi"), tools=tools)
        assert text.startswith(json.dumps(tools, sort_keys=True))


def test_gemmas_turn_stays_open_after_words_and_a_call():
    text = render(GEMMA, calling("Ayr", content="Wait."), tools=TOOLS)
    assert "thought\nWait.<channel|><|tool_call>" in text and text.endswith("<|tool_response>ayr")
    earlier = render(GEMMA, calling("Ayr", content="Wait.") + turns("user|More"), tools=TOOLS)
    assert "ayrWait.</s>" in earlier


def test_gemma_sees_a_result_that_comes_late():
    question, turn, ely, ayr = calling("Ayr", "Ely")
    text = render(GEMMA, [question, turn, ely, *turns("user|Wait"), ayr], tools=TOOLS)
    assert "<|tool_response>ely" in text and "<tool_response>\nayr" in text


@pytest.mark.parametrize(
    ("template", "token"),
    [(GEMMA, "<|tool_response>"), (source("<arg_key><|observation|>"), "<|observation|>")],
    ids=["Gemma 4", "GLM"],
)
def test_a_turn_ends_where_the_results_would_start(checkpoint, template, token):
    processor = InputProcessor(checkpoint, template)
    assert processor.tokenizer.token_id(token) in processor.end_tokens


@pytest.mark.parametrize(
    ("family", "special", "before"),
    [
        ("GigaChat 3", ["<|message_sep|>\n\n", "<|role_sep|>\n"], "<|message_sep|>\n\n"),
        ("MiniCPM5", ["<function", "</function>", "<param", "</param>"], ""),
    ],
)
def test_markers_whose_special_tokens_are_not_whole_tags(tmp_path, family, special, before):
    """GigaChat 3 also ends its message before a call, which must not end its turn."""
    sign, calls = FAMILIES[family]
    template = source(head="{{ tools }}{# " + sign + " #}").replace(toy.EOS, before or toy.EOS)
    toy.actor(tmp_path, [], special=special, template=template)
    processor = InputProcessor(open_checkpoint(str(tmp_path)))
    prompt = processor.chat(Chat(messages=turns("user|Hi"), tools=TOOLS), 9999)
    message = receive(processor, prompt, f"Wait.{before}{calls}")
    assert message["content"] == "Wait."
    assert tuple(message["tool_calls"][0]["function"].values()) == ("look", CALLS[1][1])
    assert processor.end_tokens == [processor.tokenizer.token_id(toy.EOS)]


def test_gemmas_reasoning_markers_are_special_tokens(checkpoint):
    processor = InputProcessor(checkpoint, GEMMA)
    prompt = processor.chat(Chat(messages=turns("user|Hi")), 9999)
    message = receive(processor, prompt, "<|channel>thought\nHm.<channel|>Yes.")
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes.")


def test_ministral_gets_reasoning_as_a_part():
    parts = (
        "{% for p in m.content %}{{ p.text or '' }}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking }}{% endfor %}"
    )
    template = source(
        body="{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    )
    question, answer = turns("user|Hi", "assistant|Yes.")
    text = render(template, [question, answer | {"reasoning_content": "Hm."}, question])
    assert "[assistant][THINK]Hm.[/THINK]Yes.</s>" in text


@pytest.mark.parametrize(
    ("head", "model_type", "thinks"),
    [("", "mimo", True), ("Phi, an AI math expert", "phi3", True), ("", "phi3", False)],
)
def test_models_that_reason_without_a_tag_in_their_template(head, model_type, thinks):
    form = ChatFormat(source(head=head), {}, model_type=model_type)
    _, reply = form.write(Chat(messages=turns("user|Hi")))
    assert (read(reply, ["<think>Hm.</think>Yes."])[0] == ("reasoning", "Hm.")) == thinks
