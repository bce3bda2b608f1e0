"""Chat templates: as transformers renders them, and what is done for those that cannot."""

import pytest
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support import toy
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.errors import CheckpointError, RequestError
from whimbrel.frontend.processor import InputProcessor
from whimbrel.text.chat import Chat
from whimbrel.text.chat_format import ChatFormat

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
FUNCTION = {"name": "look", "description": "<é>", "parameters": {"type": "object", "a": 1}}
TOOLS = [{"type": "function", "function": FUNCTION}]
PLAIN = "{% for m in messages %}CHECK[{{ m.role }}|{{ m.content }}]{% endfor %}"
WITH_CALLS = (
    "{% for t in tools or [] %}{{ t.function.name }}:{% endfor %}"
    "{% for m in messages %}CHECK[{{ m.role }}|{{ m.content }}"
    "{% for c in m.tool_calls %}({{ CALL }}){% endfor %}]{% endfor %}"
)


def turns(*specs):
    return [dict(zip(("role", "content"), spec.split("|"), strict=True)) for spec in specs]


def calling(*cities, **said):
    """Build a conversation with a call for each city, and their results in reverse order."""
    function = '{{"x": "{}"}}'.format
    calls = [{"id": it, "function": {"name": "look", "arguments": function(it)}} for it in cities]
    results = [{"role": "tool", "tool_call_id": it, "content": it.lower()} for it in cities[::-1]]
    return [*turns("user|Hi"), {"role": "assistant", "tool_calls": calls, **said}, *results]


def template(source=PLAIN, refuses="false", call="c.function.arguments.x or c.function.arguments"):
    check = "{% if " + refuses + " %}{{ raise_exception('Not like that') }}{% endif %}"
    return source.replace("CHECK", check).replace("{{ CALL }}", "{{ " + call + " }}")


def render(source, messages, **chat):
    form = ChatFormat(source, {"bos_token": "<s>"})
    return form.write(Chat(messages=messages, **chat))[0]


@pytest.mark.parametrize("model", [toy.SMOLLM, SMOLLM3, GRANITE])
def test_real_templates_give_the_ids_of_transformers(model):
    processor = InputProcessor(open_checkpoint(model, "dummy"))
    reference = transformers.AutoTokenizer.from_pretrained(model)
    talk = turns("system|Be brief.", "user| Hi, 🐦 ", "assistant|Hello.\n", "user|<b>&")
    cases = [{"messages": talk}, {"messages": talk[1:2]}]
    cases += [
        {"messages": talk[:3], "continue_final_message": True, "add_generation_prompt": False}
    ]
    cases += [{"messages": talk, "tools": TOOLS}] * (model != toy.SMOLLM)
    for case in cases:
        options = {"add_generation_prompt": True} | case
        wanted = reference.apply_chat_template(options.pop("messages"), **options)["input_ids"]
        assert processor.chat(Chat(**case), 1000).tokens == wanted


def test_the_features_of_transformers_jinja():
    source = """\
{{ bos_token }}{{ strftime_now("%Y") }} {{ mood }} {{ documents is none }}
  {% for message in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
  {% endfor %}
{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}
{{ messages | tojson(false, none, (",", ":"), true) }}{{ strftime_now(format="%Y") }}
{{ dict(a=1) }}{{ dict.fromkeys("ab", 0) }}{{ dict.clear is defined }}
{{ tools | tojson(indent=2) }}{{ tools | tojson(separators=(",", ":"), sort_keys=true) }}
"""
    messages = turns("user|<é>", "assistant|'", "user|unseen")
    (wanted,), _ = render_jinja_template(
        [messages], tools=TOOLS, chat_template=source, bos_token="<s>", mood="calm"
    )
    assert render(source, messages, tools=TOOLS, variables={"mood": "calm"}) == wanted


def test_a_template_is_sandboxed_and_its_errors_are_passed_on():
    with pytest.raises(RequestError, match="unsafe"):
        render("{{ messages.__class__.__mro__ }}", turns("user|Hi"))
    with pytest.raises(RequestError, match="Not like that"):
        render(template(refuses="m.role == 'system'"), turns("system|Hi"))
    with pytest.raises(CheckpointError, match="line 2"):
        render("\n{% if %}", turns("user|Hi"))


def test_text_parts_join_with_a_newline():
    parts = [{"type": "text", "text": text} for text in "ab"]
    for role in ("system", "user", "assistant", "tool"):
        assert render(template(), [{"role": role, "content": parts}]) == f"[{role}|a\nb]"


def test_developer_is_system_unless_the_template_knows_it():
    messages = turns("developer|Hi")
    assert render(template(), messages) == "[system|Hi]"
    knowing = template(refuses="m.role not in ('developer', 'user')")
    assert render(knowing, messages) == "[developer|Hi]"


REPEATS = "m.role == (loop.previtem or {}).role"
AGENT = turns("system|A", "developer|B", "user|C", "user|D", "assistant|E", "system|F", "user|G")


@pytest.mark.parametrize(
    ("refuses", "wanted"),
    [
        ("false", "[system|A][system|B][user|C][user|D][assistant|E][system|F][user|G]"),
        (
            "m.role == 'system' and not loop.first",
            "[system|A+B][user|C][user|D][assistant|E][user|F][user|G]",
        ),
        (
            f"m.role == 'system' and not loop.first or {REPEATS}",
            "[system|A+B][user|C+D][assistant|E][user|F+G]",
        ),
        ("m.role == 'system'", "[user|A+B+C+D][assistant|E][user|F+G]"),
    ],
)
def test_an_agents_turns_are_reshaped_only_as_far_as_needed(refuses, wanted):
    text = render(template(refuses=refuses), AGENT, may_reshape=True)
    assert text.replace("\n\n", "+") == wanted


def test_words_after_a_result():
    strict = template(WITH_CALLS, "m.role == 'user' and (loop.previtem or {}).role == 'tool'")
    text = render(strict, calling("Ayr") + turns("user|More"), may_reshape=True)
    assert text.endswith("[assistant|(Ayr)][tool|ayr\n\nMore]")


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (template(WITH_CALLS), "[assistant|(Ayr)(Ely)][tool|ayr][tool|ely]"),
        (
            template(WITH_CALLS, "m.tool_calls | length > 1"),
            "[assistant|(Ayr)][tool|ayr][assistant|(Ely)][tool|ely]",
        ),
        (
            template(WITH_CALLS, call="'' + c.function.arguments"),
            '[assistant|({"x": "Ayr"})({"x": "Ely"})][tool|ayr][tool|ely]',
        ),
        (
            template(WITH_CALLS, "m.role == 'tool' and m.tool_call_id | length != 9"),
            "[assistant|(Ayr)(Ely)][tool|ayr][tool|ely]",
        ),
        (
            template(WITH_CALLS, call="''") + "{# <|tool_call|> #}",
            '[assistant|<|tool_call|>[{"name": "look", "arguments": {"x": "Ayr"}}, '
            '{"name": "look", "arguments": {"x": "Ely"}}]][tool|ayr][tool|ely]',
        ),
    ],
    ids=["as given", "one a turn", "quoted", "short ids", "calls not shown"],
)
def test_earlier_calls(source, wanted):
    assert render(source, calling("Ayr", "Ely"), tools=TOOLS) == f"look:[user|Hi]{wanted}"


def test_words_beside_reasoning_and_a_call():
    source = template(WITH_CALLS, "m.content and m.thinking", "m.thinking ~ c.function.arguments.x")
    text = render(source, calling("Ayr", content="So.", reasoning_content="Hm."), tools=TOOLS)
    assert "[assistant|(Hm.\n\nSo.Ayr)]" in text


def test_a_tool_without_a_description():
    source = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    bare = [{"type": "function", "function": {"name": "bell"}}]
    assert render(source + template(), turns("user|Hi"), tools=bare) == "bell[user|Hi]"


def test_a_template_that_knows_no_tools_is_told_of_them():
    system, rest = render(template(), calling("Ayr"), tools=TOOLS).split("[user|Hi]")
    assert system.startswith("[system|") and '"description": "<é>"' in system
    assert rest == (
        '[assistant|<tool_call>\n{"name": "look", "arguments": {"x": "Ayr"}}\n</tool_call>]'
        "[user|<tool_response>\nayr\n</tool_response>]"
    )
    assert render(template(), turns("user|Hi"), tools=TOOLS, tool_choice="none") == "[user|Hi]"


def test_results_keep_their_order_where_ids_are_shown():
    source = template(WITH_CALLS, call="c.id ~ c.function.arguments.x")
    source = source.replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")
    text = render(source, calling("Ayr", "Ely"), tools=TOOLS)
    assert text.endswith("[assistant|(AyrAyr)(ElyEly)][tool|Elyely][tool|Ayrayr]")


def test_results_find_their_calls_in_any_history():
    source = template(WITH_CALLS)
    unanswered = calling("Ayr", "Ely")[:-1]
    assert render(source, unanswered).endswith("[assistant|(Ely)(Ayr)][tool|ely]")
    (_, first, ayr), (_, second, ely) = calling("Ayr"), calling("Ely")
    text = render(source, [*turns("user|Hi"), first, second, ely, ayr])
    assert text.endswith("[assistant|(Ayr)][assistant|(Ely)][tool|ayr][tool|ely]")
    ids_used_again = calling("Ayr", "Ely") + calling("Ely", "Ayr")
    assert render(source, ids_used_again).endswith("(Ely)(Ayr)][tool|ely][tool|ayr]")


def test_results_find_their_calls_across_a_users_message():
    source, (wait,) = template(WITH_CALLS), turns("user|Wait")
    question, turn, rye, ely, ayr = calling("Ayr", "Ely", "Rye")
    text = render(source, [question, turn, ely, wait, rye, ayr])
    assert text.endswith("(Ely)(Ayr)(Rye)][tool|ely][user|Wait][tool|ayr][tool|rye]")
    text = render(source, [question, turn, ely, wait, rye])
    assert text.endswith("(Ely)(Rye)(Ayr)][tool|ely][user|Wait][tool|rye]")
    (_, first, ayr), (_, second, ely) = calling("Ayr"), calling("Ely")
    text = render(source, [question, first, wait, second, ely, ayr])
    assert text.endswith("(Ayr)][user|Wait][assistant|(Ely)][tool|ayr][tool|ely]")


@pytest.mark.parametrize(
    "source",
    [template(), template(WITH_CALLS).replace("in m.tool_calls", "in m.tool_calls if tools")],
    ids=["never shows calls", "shows them only beside tools"],
)
def test_earlier_calls_stay_when_no_tools_are_offered(source):
    assert render(source, calling("Ayr")) == (
        '[user|Hi][assistant|<tool_call>\n{"name": "look", "arguments": {"x": "Ayr"}}\n'
        "</tool_call>][user|<tool_response>\nayr\n</tool_response>]"
    )


def test_other_forms_of_an_answer_do_not_vanish():
    refusal = {"role": "assistant", "content": None, "refusal": "No."}
    assert render(template(), [*turns("user|Hi"), refusal]) == "[user|Hi][assistant|No.]"
    with pytest.raises(RequestError, match="function_call"):
        render(template(), [{"role": "assistant", "function_call": {"name": "look"}}])


def test_a_failed_call_says_so():
    *history, result = calling("Ayr")
    source = template(WITH_CALLS)
    assert render(source, [*history, result | {"is_error": False}]).endswith("[tool|ayr]")
    text = render(source, [*history, result | {"is_error": True}])
    assert text.endswith("[tool|The tool call failed.\nayr]")


FIRST_SYSTEM = "m.role != 'system' or m == messages[0]"


@pytest.mark.parametrize(
    ("shown", "given", "wanted"),
    [
        ("m.role != 'system'", "system|A user|B", "[user|A+B]"),
        ("m.role != 'tool'", "user|A tool|B", "[user|A+<tool_response>\nB\n</tool_response>]"),
        (FIRST_SYSTEM, "system|A user|B", "[system|A][user|B]"),
        (FIRST_SYSTEM, "system|A system|B user|C", "[system|A+B][user|C]"),
        (FIRST_SYSTEM, "user|A system|B", "[user|A][user|B]"),
    ],
)
def test_turns_that_a_template_would_skip_are_reshaped(shown, given, wanted):
    source = template().replace("in messages", f"in messages if {shown}")
    assert render(source, turns(*given.split())).replace("\n\n", "+") == wanted


@pytest.mark.parametrize("plain_role", ["none", "system"])
def test_a_template_that_reads_parts_gets_them(plain_role):
    parts = "{% for p in m.content | selectattr('type', 'eq', 'text') %}{{ p.text }}{% endfor %}"
    either = "{% if m.role == 'ROLE' %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    source = template().replace("{{ m.content }}", either.replace("ROLE", plain_role))
    talk = turns("system|A", "user|B", "assistant|C")
    assert render(source, talk) == "[system|A][user|B][assistant|C]"
    assert render(source, talk, continue_final_message=True) == "[system|A][user|B][assistant|C"


def test_a_template_that_loses_the_users_words_is_refused():
    with pytest.raises(RequestError, match="leaves the user's message out"):
        render("USER: {{ prompt }} ASSISTANT:", turns("user|Hi"))
    after_system = template().replace("in messages", "in messages[1:]") + "{{ messages[0].role }}"
    with pytest.raises(RequestError, match="leaves the user's message out"):
        render(after_system, turns("user|Hi"))
