"""Strict tools under automatic choice: what the grammar lets through, the parser reads as valid."""

import json
import random

import jsonschema
import numpy as np
import pytest

from tests.support import toy
from tests.text.test_replies import CALLS, FAMILIES, HARMONY, read
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import SamplingParams
from whimbrel.engine.grammars import GrammarCompiler
from whimbrel.frontend.processor import InputProcessor
from whimbrel.text.chat import Chat
from whimbrel.text.grammar import choice_grammar, json_grammar, text_grammar

MARKERS = """<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>
<|python_tag|> [TOOL_CALLS] [CALL_ID] [ARGS] <|tool_call|> ｜DSML｜ <｜tool▁calls▁begin｜>
<｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜> <|start|> <|channel|>
<|constrain|> <|message|> <|end|> <|call|> <|other|> <minimax:tool_call> </minimax:tool_call>
<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|>
<|tool_call_argument_begin|> <|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|/tool_call|>
<|tool_call_start|> <function_calls> </function_calls> <|python_start|> <|python_end|>
<|START_ACTION|> <|END_ACTION|> <|function_call|>"""
REPLIES = FAMILIES | {"gpt-oss": ("<|channel|>", HARMONY)}


def record(**properties):
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


LOOK = record(code={"enum": ["42", "43"]}, days={"type": "integer"}, note={"type": "string"})
VARIED = record(
    kind={"$ref": "#/$defs/kind"},
    maybe={"anyOf": [{"type": "string", "enum": ["1"]}, {"type": "null"}]},
    short={"type": "string", "pattern": "^[0-9]{2}$"},
    sizes={"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
    flag={"type": "boolean"},
) | {"$defs": {"kind": {"enum": ["true", "b"]}, "size": {"enum": [1, 2.5]}}}
VARIED["required"].remove("flag")


def offer(schema, *, loose=("bell",)):
    functions = [{"name": "look", "parameters": schema, "strict": True}]
    functions += [{"name": name} for name in loose]
    return [{"type": "function", "function": each} for each in functions]


class Model:
    """A checkpoint's tokenizer and grammar compiler."""

    def __init__(self, folder):
        self.checkpoint = open_checkpoint(str(folder))
        self.size, (self.end,) = self.checkpoint.config["vocab_size"], self.checkpoint.end_tokens
        self.compiler = GrammarCompiler(self.checkpoint.tokenizer_json(), self.size, [self.end])
        self.tokenizer = InputProcessor(self.checkpoint).tokenizer

    def prompt(self, sign, tools, ending="", grammar=None):
        processor = InputProcessor(
            self.checkpoint, "{{ tools }}{{ messages }}{# " + sign + " #}" + ending
        )
        return processor.chat(
            Chat(messages=[{"role": "user", "content": "Hi"}], tools=tools), 9999, grammar
        )

    def allowed(self, constraint):
        bits = np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")
        return np.flatnonzero(bits[: self.size]).tolist()

    def follow(self, prompt, text):
        """The constraint after `text`, or None if that is not allowed."""
        constraint = self.compiler.compile(prompt.grammar)()
        for token in self.tokenizer.encode(text, special=False):
            if token not in self.allowed(constraint):
                return None
            constraint.accept(token)
        return constraint

    def accepts(self, prompt, text):
        return self.follow(prompt, text + toy.EOS) is not None


@pytest.mark.parametrize("family", REPLIES)
def test_a_family_keeps_its_own_format(model, family):
    sign, calls = REPLIES[family]
    words = "" if family == "gpt-oss" else "Let me <|other|>look. "
    prompt = model.prompt(sign, offer(LOOK))
    assert read(prompt.reply, [calls])[-4:] == CALLS
    calls = calls.partition("<|call|>")[0]  # which is one of gpt-oss's end tokens
    assert model.accepts(prompt, words + calls)
    for right, wrong in (("42", "44"), ("3", "x"), ("days", "weeks"), ("look", "leap")):
        assert not model.accepts(prompt, words + calls.replace(right, wrong))


@pytest.mark.slow
@pytest.mark.parametrize("family", REPLIES)
def test_any_call_that_the_grammar_allows_is_valid(model, family):
    sign, calls = REPLIES[family]
    prompt, rng = model.prompt(sign, offer(VARIED, loose=())), random.Random(family)
    opening = calls[: calls.index("look")]
    for _ in range(8):
        constraint, tokens = model.follow(prompt, opening), []
        while model.end not in (allowed := model.allowed(constraint)):
            tokens.append(rng.choice(allowed))
            constraint.accept(tokens[-1])
            assert len(tokens) < 3000, model.tokenizer.decode(tokens)[:400]
        parts = read(prompt.reply, [opening + model.tokenizer.decode(tokens)])
        found = [json.loads(text) for kind, text in parts if kind == "arguments"]
        assert found, opening + model.tokenizer.decode(tokens)
        for arguments in found:
            jsonschema.validate(arguments, VARIED)


@pytest.mark.parametrize("family", ["Qwen3-Coder", "GLM", "DeepSeek-V4", "MiniMax-M2", "Gemma 4"])
def test_a_value_may_hold_its_closing_tag(model, family):
    sign, calls = FAMILIES[family]
    tags = '</parameter> a </arg_value> b </｜DSML｜parameter> c <|"|> d'
    prompt, text = model.prompt(sign, offer(LOOK)), calls.replace("<b>", tags)
    assert model.accepts(prompt, text)
    assert tags in json.loads(read(prompt.reply, [text])[1][1])["note"]


def test_gemma_keeps_its_notation_inside_lists_and_objects(model):
    node = record(
        name={"type": "string"}, Next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}
    )
    schema = record(z={"type": "array", "items": {"$ref": "#/$defs/node"}}, a={"type": "number"})
    prompt = model.prompt(
        "<|tool_call>", offer(schema | {"$defs": {"node": node}, "required": ["z"]})
    )

    def accepts(text):
        return model.accepts(prompt, f"<|tool_call>call:{text}<tool_call|>".replace("~", '<|"|>'))

    assert accepts("look{a:1.5,z:[{name:~b~,Next:{name:~~,Next:None}},{name:~c~,Next:null}]}")
    assert accepts("look{z:[]}") and accepts("bell{a:[1,{b:~c~}],d:true}")
    for wrong in ("look{a:1}", "look{,z:[]}", "look{z:[{name:1,Next:null}]}", "look{z:[{}]}"):
        assert not accepts(wrong)


@pytest.mark.parametrize(
    ("family", "said"),
    [
        (
            "Qwen3-Coder",
            "<tool_call><function=look><parameter=a>\nTrue\n</parameter><parameter=b>\nNone\n"
            '</parameter><parameter=c>\n[{"d": "e"}]\n</parameter></function></tool_call>',
        ),
        ("LFM2", "<|tool_call_start|>[look(a=True, b=None, c=[{'d': 'e'}])]<|tool_call_end|>"),
    ],
)
def test_pythons_spellings_are_allowed_where_templates_write_them(model, family, said):
    items = {"type": "array", "items": record(d={"type": "string"})}
    schema = record(a={"type": "boolean"}, b={"type": ["integer", "null"]}, c=items)
    prompt = model.prompt(FAMILIES[family][0], offer(schema))
    assert model.accepts(prompt, said)
    assert json.loads(read(prompt.reply, [said])[1][1]) == {"a": True, "b": None, "c": [{"d": "e"}]}
    assert not model.accepts(prompt, said.replace("True", "None"))
    assert not model.accepts(prompt, said.replace("None", "True"))


def test_words_and_reasoning_are_free(model):
    bad = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
    prompt = model.prompt("<tool_call> <think>", offer(LOOK))
    assert model.accepts(prompt, 'No call: {"name": "look"} <tool') and model.accepts(prompt, "")
    assert model.accepts(prompt, f"<think>{bad}</think>Fine.")
    assert model.accepts(prompt, f"<think>Hm.</think>{FAMILIES['Hermes'][1]}")
    assert not model.accepts(prompt, f"<think>Hm.</think>{bad}")
    assert not model.accepts(prompt, f"Well <think>{bad}")
    opened = model.prompt("<tool_call>", offer(LOOK), ending="<think>")
    assert model.accepts(opened, f"{bad}</think>Fine.")
    assert not model.accepts(opened, f"</think>{bad}")


def test_llamas_bare_calls(model):
    prompt = model.prompt("<|start_header_id|>", offer(LOOK))
    calls = FAMILIES["Llama 3"][1].removeprefix("<|python_tag|>")
    assert model.accepts(prompt, calls) and read(prompt.reply, [calls]) == CALLS
    assert model.accepts(prompt, '{"name": "Ada", "born": 1815}')
    assert not model.accepts(prompt, ' {"name": "look", "parameters": {}}')
    unseen = '{"parameters": {}, "name": "look"}'
    assert read(prompt.reply, [unseen]) == [("text", unseen)]


def test_a_call_in_place_of_a_schema_is_strict_too(tmp_path):
    model = Model(toy.actor(tmp_path, [], special=MARKERS.split()))
    sign, calls = FAMILIES["Hermes"]
    prompt = model.prompt(sign, offer(LOOK), grammar=choice_grammar(["yes"], "field"))
    assert model.accepts(prompt, "yes") and model.accepts(prompt, calls)
    assert not model.accepts(prompt, "no") and not model.accepts(prompt, calls.replace("42", "4"))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("family", REPLIES)
def test_a_schema_leaves_room_for_a_call(model, family, strict):
    sign, calls = REPLIES[family]
    tools, final = offer(LOOK), ""
    tools[0]["function"]["strict"] = strict
    prompt = model.prompt(sign, tools, grammar=json_grammar(record(name={"const": "a"}), "field"))
    if family == "gpt-oss":
        thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        final = f"{thought}<|channel|>final<|message|>"
        calls = thought + calls.split("<|start|>assistant")[2].removesuffix("<|call|>")
        assert not model.accepts(prompt, "<|channel|>analysis<|message|>Hm.")
    assert model.accepts(prompt, calls) and read(prompt.reply, [calls]).count(CALLS[0]) == 1
    assert model.accepts(prompt, calls.replace("42", "44")) != strict
    assert model.accepts(prompt, final + '{"name": "a"}')
    for wrong in ('{"name": "b"}', "Words.", "", f"Words. {calls}"):
        assert not model.accepts(prompt, final + wrong)


def test_a_schema_leaves_room_for_llamas_bare_call(model):
    schema = json_grammar(record(name={"type": "string"}, born={"type": "integer"}), "field")
    prompt = model.prompt("<|start_header_id|>", offer(LOOK), grammar=schema)
    call = '{"name": "look", "parameters": {"code": "42", "days": 3, "note": ""}}'
    assert model.accepts(prompt, call) and not model.accepts(prompt, call.replace("42", "44"))
    for name in ("Ada", "look", "looking"):
        assert model.accepts(prompt, json.dumps({"name": name, "born": 1815}))


@pytest.mark.parametrize(
    ("kind", "text"),
    [("regex", "a+/"), ("grammar", 'root ::= "a"+ "/"'), ("grammar", 'start: "a"+ "/" // note')],
)
def test_any_grammar_leaves_room_for_a_call(model, kind, text):
    sign, calls = FAMILIES["Hermes"]
    prompt = model.prompt(sign, offer(LOOK), grammar=text_grammar(kind, text, "field"))
    assert model.accepts(prompt, "aa/") and model.accepts(prompt, calls)
    assert not model.accepts(prompt, "aa")


def test_an_answer_may_start_like_an_opener(tmp_path):
    model = Model(toy.actor(tmp_path, [], special=MARKERS.split()))
    tags = 'start: "<" "top" ">"'
    prompt = model.prompt("<tool_call>", offer(LOOK), grammar=text_grammar("grammar", tags, "f"))
    assert model.accepts(prompt, "<top>")


def test_only_strict_tools_need_a_grammar(model):
    assert model.prompt("<tool_call>", offer(LOOK)[1:]).grammar is None


@pytest.mark.parametrize("schema", [LOOK | {"minProperties": 1}, record(x={"$ref": "#"})])
def test_what_tags_cannot_enforce_is_refused(model, schema):
    with pytest.raises(RequestError, match="strict cannot be enforced"):
        model.prompt("<arg_key>", offer(schema))


def test_a_stop_token_waits_for_the_end_of_a_schema(model):
    def stopping_at(text):
        params = SamplingParams(stop_token_ids=model.tokenizer.encode(text, special=False))
        grammar = json_grammar(record(a={"type": "string"}), "field")
        return model.prompt("", [], grammar=grammar).stopping_at(params)

    assert model.accepts(stopping_at("#"), '{"a": "b"}')
    assert model.follow(stopping_at("#"), '{"a": "#') is None
    stuck = model.follow(stopping_at("}"), '{"a": "b"')
    assert model.allowed(stuck) == [model.end]
    with pytest.raises(RequestError, match="stop_token_ids"):
        stuck.check()
