from tests.support import toy
from whimbrel.checkpoint import open_checkpoint
from whimbrel.engine.grammars import GrammarCompiler
from whimbrel.text.grammar import json_grammar


def test_a_tokenizer_with_more_tokens_than_the_model():
    """Gemma 3's smallest models have such a tokenizer."""
    compiler = GrammarCompiler(open_checkpoint(toy.SMOLLM).tokenizer_json(), 49_120, [2])
    constraint = compiler.compile(json_grammar({"type": "object"}, "field"))()
    assert constraint.allowed().shape == (49_120 // 32,)
    assert constraint.allowed().any()
