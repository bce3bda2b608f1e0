"""Each family's way of writing calls and reasoning, read the same wherever the text is cut."""

import ast
import json
import random

import pytest

from whimbrel.text.chat import Chat
from whimbrel.text.chat_format import ChatFormat
from whimbrel.text.replies import ReplyParser

PROPERTIES = {"code": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": "string"}}
TOOLS = [
    {"type": "function", "function": {"name": "look", "parameters": {"properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "bell"}},
]
NOTE = 'é "}" \\ <b>\n two'
ARGUMENTS = json.dumps({"code": "42", "days": 3, "note": NOTE}, ensure_ascii=False)
CALLS = [("call", "look"), ("arguments", ARGUMENTS), ("call", "bell"), ("arguments", "{}")]
LOOK, BELL = f'{{"name": "look", "arguments": {ARGUMENTS}}}', '{"name": "bell", "arguments": {}}'


def deepseek(*calls):
    each = (f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>" for call in calls)
    return "<｜tool▁calls▁begin｜>" + "\n".join(each) + "<｜tool▁calls▁end｜>"


def dsml(outer, space=""):
    def element(name, attributes, body):
        return f"<｜DSML｜{space}{name}{attributes}>{body}</｜DSML｜{space}{name}>\n"

    values = ("code", "true", "42"), ("days", "false", "3"), ("note", "true", NOTE)
    look = "".join(element("parameter", f' name="{k}" string="{s}"', v) for k, s, v in values)
    calls = element("invoke", ' name="look"', f"\n{look}") + element("invoke", ' name="bell"', "\n")
    return element(outer, "", f"\n{calls}")


def tagged(form):
    return "".join(form.format(*pair) for pair in json.loads(ARGUMENTS).items())


GLM = tagged("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
CODER = tagged("<parameter={}>\n{}\n</parameter>\n")
MINIMAX = tagged('<parameter name="{}">{}</parameter>\n')
MINICPM = tagged('<param name="{}">{}</param>').replace(NOTE, f"<![CDATA[{NOTE}]]>")
MIMO = tagged("<parameter={}>{}</parameter>\n")
PYTHON = f'look(code="42", days=3, note={json.dumps(NOTE, ensure_ascii=False)})'
GEMMA = f'look{{code:<|"|>42<|"|>,days:3,note:<|"|>{NOTE}<|"|>}}'
ACTIONS = (
    f'[\n    {{"tool_call_id": "0", "tool_name": "look", "parameters": {ARGUMENTS}}},'
    '\n    {\n        "tool_name": "bell",\n        "parameters": {}\n    }\n]'
)
# By family: what its template is known by, and how it writes the two calls.
FAMILIES = {
    "Hermes": ("<tool_call>", f"<tool_call>\n{LOOK}\n</tool_call>\n<tool_call>{BELL}</tool_call>"),
    "Qwen3-Coder": (
        "<tool_call> <parameter=",
        f"<tool_call>\n<function=look>\n{CODER}</function>\n</tool_call>\n"
        "<tool_call>\n<function=bell>\n</function>\n</tool_call>",
    ),
    "GLM": (
        "<tool_call> <arg_key>",
        f"<tool_call>look\n{GLM}</tool_call>\n<tool_call>bell</tool_call>",
    ),
    "Llama 3": (
        "<|start_header_id|>",
        f"<|python_tag|>{LOOK}; {BELL}".replace('"arguments"', '"parameters"'),
    ),
    "Mistral 7B": ("[TOOL_CALLS]", f"[TOOL_CALLS] [{LOOK}, {BELL}]"),
    "Mistral Small": (
        "[TOOL_CALLS]",
        f"[TOOL_CALLS]look[CALL_ID]a12345678[ARGS]{ARGUMENTS}[TOOL_CALLS]bell[ARGS]{{}}",
    ),
    "Granite 3": ("<|tool_call|>", f"<|tool_call|>[{LOOK}, {BELL}]"),
    "Granite 3.1": ("<|tool_call|>", f"<tool_call>[{LOOK}, {BELL}]"),
    "DeepSeek-V3": (
        "<｜tool▁call▁begin｜>",
        deepseek(
            f"function<｜tool▁sep｜>look\n```json\n{ARGUMENTS}\n```",
            "function<｜tool▁sep｜>bell\n```json\n{}\n```",
        ),
    ),
    "DeepSeek-V3.1": (
        "<｜tool▁call▁begin｜>",
        deepseek(f"look<｜tool▁sep｜>{ARGUMENTS}", "bell<｜tool▁sep｜>{}"),
    ),
    "DeepSeek-V3.2": ("｜DSML｜", dsml("function_calls")),
    "DeepSeek-V4": ("｜DSML｜", dsml("tool_calls")),
    "DeepSeek-V4.1": ("｜DSML｜", dsml("calls", " ")),
    "MiMo-V2": (
        "<parameter= #}{% for m in messages if m.tool_calls %}"
        ">{{ m.tool_calls[0].function.arguments.x }}<{% endfor %}{#",
        f"<tool_call>\n<function=look>\n{MIMO}</function>\n</tool_call>"
        "<tool_call>\n<function=bell>\n</function>\n</tool_call>",
    ),
    "MiniMax-M2": (
        "<minimax:tool_call>",
        f'<minimax:tool_call>\n<invoke name="look">\n{MINIMAX}</invoke>\n'
        '<invoke name="bell">\n</invoke>\n</minimax:tool_call>',
    ),
    "Kimi K2": (
        "<|tool_call_begin|>",
        "<|tool_calls_section_begin|>"
        f"<|tool_call_begin|>functions.look:0<|tool_call_argument_begin|>{ARGUMENTS}"
        "<|tool_call_end|><|tool_call_begin|>functions.bell:1<|tool_call_argument_begin|>{}"
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "Gemma 4": (
        "<|tool_call>",
        f"<|tool_call>call:{GEMMA}<tool_call|><|tool_call>call:bell{{}}<tool_call|>",
    ),
    "LFM2": ("<|tool_list_start|>", f"<|tool_call_start|>[{PYTHON}, bell()]<|tool_call_end|>"),
    "OLMo 3": ("<function_calls>", f"<function_calls>{PYTHON}\nbell()</function_calls>"),
    "Nemotron-H": ("<TOOLCALL>", f"<TOOLCALL>[{LOOK}, {BELL}]</TOOLCALL>"),
    "Apriel": ("<tool_call> <tool_calls>[", f"<tool_calls>[{LOOK}, {BELL}]</tool_calls>"),
    "Functionary 3.1": (
        "<|start_header_id|> <function=example_function_name>{",
        f"<function=look>{ARGUMENTS}</function><function=bell>{{}}</function>",
    ),
    "MiniCPM5": (
        '<param name="',
        f'<function name="look">{MINICPM}</function>\n<function name="bell"></function>',
    ),
    "GigaChat 3": (
        "<|role_sep|>",
        f"function call<|role_sep|>\n{LOOK}function call<|role_sep|>\n{BELL}",
    ),
    "GigaChat 3.1": (
        "<|role_sep|> <|function_call|>",
        f"<|function_call|>{LOOK}<|function_call|>{BELL}",
    ),
    "Llama 4": ("<|header_start|> <|python_end|>", f"<|python_start|>{LOOK}{BELL}<|python_end|>"),
    "Llama 4 in Python": ("[func_name1(", f"[{PYTHON}, bell()]"),
    "Command A": ("<|START_ACTION|>", f"<|START_ACTION|>{ACTIONS}<|END_ACTION|>"),
    "Command R": ("Action:\n```json", f"Action: ```json\n{ACTIONS}\n```"),
    "Phi-4-mini": ("<|/tool|>", f"<|tool_call|>[{LOOK}, {BELL}]<|/tool_call|>"),
}
HARMONY = (
    "<|channel|>analysis<|message|>Hm.<|end|>"
    "<|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
    "<|start|>assistant<|channel|>commentary to=functions.look <|constrain|>json"
    f"<|message|>{ARGUMENTS}<|call|>"
    "<|start|>assistant to=functions.bell<|channel|>commentary json<|message|>{}"
)


def reply_format(sign, ending="", **chat):
    source = "{{ tools }}{{ messages }}{# " + sign + " #}" + ending
    given = Chat(**{"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS} | chat)
    return ChatFormat(source, {}).write(given)[1]


def read(form, pieces):
    parser, parts = ReplyParser(form), []
    for index, piece in enumerate(pieces, 1):
        for kind, text in parser.feed(piece, last=index == len(pieces)):
            if parts and parts[-1][0] == kind != "call":
                text = parts.pop()[1] + text
            parts.append((kind, text))
    return parts


def parse(form, text):
    """Parse a reply, and check that its parts are the same wherever the text is cut."""
    whole = read(form, [text])
    assert read(form, [*text, ""]) == whole
    for cut in range(len(text)):
        assert read(form, [text[:cut], text[cut:]]) == whole
    return whole


@pytest.mark.parametrize("family", FAMILIES)
def test_reasoning_words_and_two_calls(family):
    sign, calls = FAMILIES[family]
    text = f"<think>\nHm.\n</think>\n\nWait.\n\n{calls}"
    said = [("reasoning", "Hm."), ("text", "Wait.")]
    assert parse(reply_format(f"{sign} <think>"), text) == said + CALLS


@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_not_a_valid_call_stays_text(family):
    sign, calls = FAMILIES[family]
    for text in (calls.replace("look", "leap").replace("bell", "ball"), calls[: calls.index("é")]):
        assert parse(reply_format(sign), text) == [("text", text)]


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("note", "<![CDATA[ a</param></function>]]>", " a</param></function>"),
        ("note", " ['a']", " ['a']"),
        ("other", """[{'a': "it's"}, True, None]""", [{"a": "it's"}, True, None]),
        ("other", "1, b=2", "1, b=2"),
        ("other", "1) or 2", "1) or 2"),
        ("days", "None", None),
    ],
)
def test_minicpm_writes_values_as_cdata_or_python(key, written, value):
    said = f'<function name="look"><param name="{key}">{written}</param></function>'
    arguments = json.dumps({key: value})
    assert parse(reply_format('<param name="'), said) == [CALLS[0], ("arguments", arguments)]


def test_tags_around_words_are_dropped():
    llama = reply_format("<|header_start|> <|python_start|> <|python_end|>")
    said = f"<|python_start|>I look.<|python_end|>{LOOK}{BELL}"
    assert parse(llama, said) == [("text", "I look."), *CALLS]
    command = reply_format("<|START_THINKING|> <|START_RESPONSE|> <|END_RESPONSE|>", tools=())
    said = "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Rain.<|END_RESPONSE|>"
    assert parse(command, said) == [("reasoning", "Hm."), ("text", "Rain.")]


@pytest.mark.parametrize("family", ["Llama 4 in Python", "Command R"])
def test_an_opener_in_plain_words_hides_no_later_call(family):
    sign, calls = FAMILIES[family]
    words = "Action: see [a (b)] and [1, 2]."
    assert parse(reply_format(sign), f"{words}\n{calls}") == [("text", words), *CALLS]


@pytest.mark.parametrize(
    "code",
    [
        {"$ref": "#/$defs/a~1b", "maxLength": 9},
        {"allOf": [{"$ref": "#/$defs/loop"}]},
        {"$ref": "#/$defs/loop/anyOf/1"},
    ],
)
def test_a_type_is_found_through_references(code):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}, {"$ref": "#/$defs/a~1b"}]}
    schema = {"properties": {"code": code}, "$defs": {"a/b": {"type": "string"}, "loop": loop}}
    tools = [{"type": "function", "function": {"name": "look", "parameters": schema}}, TOOLS[1]]
    sign, calls = FAMILIES["Qwen3-Coder"]
    assert read(reply_format(sign, tools=tools), [calls]) == CALLS


TAGS = {
    "GLM": ("<arg_value>", "</arg_value>", "</tool_call>"),
    "Qwen3-Coder": ("<parameter=x>", "</parameter>", "</function></tool_call>"),
    "MiniMax-M2": ('<parameter name="x">', "</parameter>", "</invoke></minimax:tool_call>"),
    "DeepSeek-V4": (
        '<｜DSML｜parameter name="x">',
        "</｜DSML｜parameter>",
        "</｜DSML｜invoke></｜DSML｜tool_calls>",
    ),
}


@pytest.mark.parametrize("family", TAGS)
def test_a_value_with_tags_is_whole_or_no_call_is_made(family):
    (sign, calls), (opener, closer, call_end) = FAMILIES[family], TAGS[family]

    def notes(inside):
        parts = parse(reply_format(sign), calls.replace("<b>", inside))
        found = [json.loads(text) for kind, text in parts if kind == "arguments"]
        return [arguments["note"] for arguments in found if arguments]

    for inside in (f"a {closer} b", call_end, f"{opener}c{closer}{call_end}"):
        assert notes(inside) == [NOTE.replace("<b>", inside)]
    for inside in (closer + call_end, opener):
        assert notes(inside) == []


def arguments_of(family, text, **chat):
    """Parse one call of `look` with `text` for its arguments. Return them, or None for no call."""
    sign, calls = FAMILIES[family]
    own = {"Gemma 4": GEMMA[5:-1], "LFM2": PYTHON[5:-1], "Qwen3-Coder": CODER, "MiMo-V2": MIMO}
    parts = parse(reply_format(sign, **chat), calls.replace((own | {"GLM": GLM})[family], text))
    return json.loads(parts[1][1]) if parts[0] == ("call", "look") else None


@pytest.mark.parametrize(
    "text",
    [
        "a='b', c=-1.5e3, d=True, e=None,",
        "a=[1, ['b', {}], {'c': False, \"d\": []}]",
        r"a='it\'s \\', b='\n\x41\u00e9\U0001f426\0', c=''",
        'a="""b\n"c" d""", e=\'\'',
        "a='<|tool_call_end|>)]', b='<|tool_call_start|>[bell()]'",
    ],
)
def test_python_arguments_are_read_as_python_reads_them(text):
    call = ast.parse(f"look({text})", mode="eval").body
    assert arguments_of("LFM2", text) == {
        it.arg: ast.literal_eval(it.value) for it in call.keywords
    }


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("from=true, a-b=null", {"from": True, "a-b": None}),
        (r'a="\ud83d\udc26\/"', {"a": "🐦/"}),
        (r"a='C:\dir'", {"a": r"C:\dir"}),
        ("a='it's\nhere'", {"a": "it's\nhere"}),
        ("a='f('b', 'c')', d=1", {"a": "f('b', 'c')", "d": 1}),
        *((text, None) for text in ("1, a=2", "a=b", "a=1+1", "a=1, a=2", "a='b' c='d'")),
        *((text, None) for text in ("a=1e999", r"a='\ud83d'", "a=" + "[" * 99 + "]" * 99)),
        ("a='b')]<|tool_call_end|> c'", None),
    ],
)
def test_what_python_would_not_read(text, wanted):
    assert arguments_of("LFM2", text) == wanted


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("a:[1,~b,~,{c:None,~d~:true}],e:~~", {"a": [1, "b,", {"c": None, "d": True}], "e": ""}),
        ("a: ~ \\n\n~, b: null", {"a": " \\n\n", "b": None}),
        ("a:~b ~ c~", {"a": 'b <|"|> c'}),
        ("a:~f{b:~c~}<tool_call|>~", {"a": 'f{b:<|"|>c<|"|>}<tool_call|>'}),
        ("a:~b~}<tool_call|>c~", None),
        ("a:b", None),
    ],
)
def test_gemmas_arguments(text, wanted):
    assert arguments_of("Gemma 4", text.replace("~", '<|"|>')) == wanted


def test_only_a_template_that_pads_values_has_them_trimmed():
    text = "<parameter=note>\na\n</parameter>"
    assert arguments_of("Qwen3-Coder", text) == {"note": "a"}
    assert arguments_of("MiMo-V2", text) == {"note": "\na\n"}


@pytest.mark.parametrize(
    ("schema", "text", "wanted"),
    [
        ({"type": "integer"}, "None", None),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string"}, "None", "None"),
        ({"enum": ["a", None]}, "None", None),
        ({"enum": ["None", None]}, "None", "None"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "7", "7"),
        ({"const": "7"}, "7", "7"),
    ],
)
def test_the_schema_types_a_value(schema, text, wanted):
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "look", "parameters": parameters}}]
    said = f"<parameter=a>\n{text}\n</parameter>"
    assert arguments_of("Qwen3-Coder", said, tools=tools) == {"a": wanted}


def test_a_key_that_is_given_twice_makes_no_call():
    sign, calls = FAMILIES["GLM"]
    assert ("call", "look") not in parse(reply_format(sign), calls.replace("days", "code"))


def test_harmony():
    form = reply_format("<|channel|>")
    assert parse(form, HARMONY) == [("reasoning", "Hm."), ("text", "Wait."), *CALLS]
    assert parse(form, "<|channel|>final<|message|>Yes.") == [("text", "Yes.")]


def test_llama_needs_no_opener():
    form = reply_format("<|start_header_id|>")
    assert parse(form, LOOK) == CALLS[:2]
    assert parse(form, ' {"name": "Ada"} is JSON') == [("text", ' {"name": "Ada"} is JSON')]


@pytest.mark.parametrize(("opener", "closer"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_reasoning(opener, closer):
    expected = [("reasoning", "Hm."), ("text", "Yes.")]
    assert parse(reply_format(opener), f"{opener}Hm.{closer}Yes.") == expected
    assert parse(reply_format("", ending=f"{opener}\n"), f"Hm.\n{closer}\nYes.") == expected
    assert parse(reply_format(opener), f"{opener}Cut sho") == [("reasoning", "Cut sho")]
    assert parse(reply_format(opener), f" A {opener} tag ") == [("text", f" A {opener} tag ")]


def test_gemmas_reasoning_has_a_label():
    expected = [("reasoning", "thought on"), ("text", "Yes.")]
    said = "thought on\n<channel|>Yes."
    assert parse(reply_format("<|channel>"), f"<|channel>thought\n{said}") == expected
    assert parse(reply_format("", ending="<|channel>thought\n"), said) == expected
    closed = reply_format("", ending="<|channel>thought\n<channel|>")
    assert parse(closed, "Yes.") == expected[1:]


@pytest.mark.parametrize(
    ("ending", "prefill", "wanted"),
    [
        ("", "<think>First,", [("reasoning", " add."), ("text", "Four.")]),
        ("<think>\n", "First,", [("reasoning", " add."), ("text", "Four.")]),
        ("", "<think>Hm.</think>So", [("text", " add.</think>Four.")]),
        ("", "So", [("text", " add.</think>Four.")]),
    ],
)
def test_a_prefill_may_leave_reasoning_open(ending, prefill, wanted):
    source = "{% for m in messages %}|{{ ending if loop.last }}{{ m.content }}{% endfor %}"
    said = {"system": "Use <think>.", "user": "Hi", "assistant": prefill}
    messages = [{"role": role, "content": text} for role, text in said.items()]
    chat = Chat(messages=messages, continue_final_message=True, variables={"ending": ending})
    _, form = ChatFormat(source + "{# <think> #}", {}).write(chat)
    assert parse(form, " add.</think>Four.") == wanted


def test_a_forced_call_streams_its_arguments():
    form = reply_format("", tool_choice="required")
    assert parse(form, f"[{LOOK}, {BELL}]") == CALLS
    assert ReplyParser(form).feed(LOOK[:35]) == [("call", "look"), ("arguments", '{"cod')]


def test_a_long_reply_is_parsed_the_same_at_once_as_in_pieces():
    sign, calls = FAMILIES["Hermes"]
    form = reply_format(sign)
    assert read(form, [calls * 50]) == read(form, [calls] * 50) == CALLS * 50


def test_without_tools_a_call_is_text():
    _, calls = FAMILIES["Hermes"]
    assert parse(reply_format("<tool_call>", tools=()), calls) == [("text", calls)]


@pytest.mark.parametrize("family", [*FAMILIES, "gpt-oss"])
def test_damaged_replies(family):
    sign, sound = FAMILIES.get(family, ("<|channel|>", HARMONY))
    form, rng = reply_format(f"{sign} <think>"), random.Random(family)
    scraps = [*form.markers, *'{}[]"\\;> \n', "NaN", "[" * 2000]
    for _ in range(300):
        text = sound
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *scraps]) + text[at + rng.choice([0, 1, 20]) :]
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=12)), len(text)]
        parts = read(form, [text])
        assert read(form, list(map(text.__getitem__, map(slice, cuts, cuts[1:])))) == parts
        assert all(isinstance(json.loads(it), dict) for kind, it in parts if kind == "arguments")
        assert all(it in ("look", "bell") for kind, it in parts if kind == "call")
