from tests.support import toy
from whimbrel.checkpoint import open_checkpoint
from whimbrel.engine.grammars import GrammarCompiler
from whimbrel.text.grammar import MAX_PROPERTIES, json_grammar


def test_a_tokenizer_with_more_tokens_than_the_model():
    """Gemma 3's smallest models have such a tokenizer."""
    compiler = GrammarCompiler(open_checkpoint(toy.SMOLLM).tokenizer_json(), 49_120, [2])
    constraint = compiler.compile(json_grammar({"type": "object"}, "field"))()
    assert constraint.allowed().shape == (49_120 // 32,)
    assert constraint.allowed().any()


def test_a_schema_may_have_the_most_properties_all_optional():
    tokenizer = toy.byte_tokenizer()
    compiler = GrammarCompiler(tokenizer.to_str(), 258, [257])
    properties = {f"p{i}": {"type": "string"} for i in range(MAX_PROPERTIES)}
    constraint = compiler.compile(json_grammar({"type": "object", "properties": properties}, "f"))()
    for token in tokenizer.encode('{"p3": "a", "p2000": "b"}</s>', add_special_tokens=False).ids:
        assert constraint.allowed()[token // 32] >> token % 32 & 1
        constraint.accept(token)
    constraint.check()
