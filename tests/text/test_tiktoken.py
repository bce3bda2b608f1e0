"""Kimi's tiktoken.model, against the tiktoken library."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken

from tests.support import toy
from tests.text.test_strict import Model, record
from whimbrel.checkpoint import open_checkpoint
from whimbrel.checkpoint.tiktoken_file import SPLIT_PATTERN
from whimbrel.core.errors import CheckpointError
from whimbrel.frontend.processor import Prompt
from whimbrel.text.detokenizer import Detokenizer
from whimbrel.text.grammar import json_grammar

WORDS = [
    "a",
    "aa",
    "b",
    "Ab",
    "AB",
    "'s",
    "'LL",
    "1",
    "23",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    ".",
    '"',
]
WORDS += ["中", "文", "々", "の", "é", "e\u0301", "Ж", "ǅ", "٣", "🐦", "\xa0", "\0", "\xad", "/"]
NAMED = {0: (toy.BOS, True), 1: (toy.EOS, True), 11: ("<|tool_call_begin|>", False)}


def random_text(rng, words=WORDS):
    return "".join(rng.choices(words, k=40))


def random_ranks():
    """Pieces of text in a random order, so that merges overlap and cross the pattern's cuts."""
    rng, pieces = random.Random(0), {bytes([byte]): None for byte in range(256)}
    while len(pieces) < 4000:
        data, start = random_text(rng).encode(), rng.randrange(30)
        pieces[data[start : start + rng.randint(2, 6)]] = None
    return {piece: rank for rank, piece in enumerate(pieces)}


RANKS = random_ranks()


def save(folder, class_name="tokenization_kimi.TikTokenTokenizer"):
    toy.actor(folder, [])
    (folder / "tokenizer.json").unlink()
    lines = (b64encode(piece) + b" %d\n" % rank for piece, rank in RANKS.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {len(RANKS) + at: {"content": it[0], "special": it[1]} for at, it in NAMED.items()}
    settings = {"added_tokens_decoder": added, "auto_map": {"AutoTokenizer": [class_name, None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = json.loads((folder / "config.json").read_text())
    config |= {"vocab_size": len(RANKS) + 256, "eos_token_id": len(RANKS) + 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(save(tmp_path_factory.mktemp("kimi")))


def test_ids_and_streamed_text_are_those_of_tiktoken(model):
    special = {text: len(RANKS) + at for at, (text, _) in NAMED.items()}
    special[f"<|reserved_token_{len(RANKS) + 255}|>"] = len(RANKS) + 255
    reference = tiktoken.Encoding(
        "kimi", pat_str=SPLIT_PATTERN, mergeable_ranks=RANKS, special_tokens=special
    )
    rng = random.Random(1)
    for _ in range(500):
        text = random_text(rng, [*WORDS, *special])
        assert model.tokenizer.encode(text) == reference.encode(text, allowed_special="all")
        ids, stream = rng.choices(range(len(RANKS)), k=20), Detokenizer(model.tokenizer.pieces)
        streamed = "".join(stream.feed([id]) for id in ids) + stream.feed([], last=True)
        assert streamed == reference.decode(ids)


def test_han_is_split_from_other_letters(model):
    words = ["a", "中文", "の", "Ab's", " AB", "123", "23", " .\n", " ", " b"]
    apart = [id for word in words for id in model.tokenizer.encode(word)]
    assert model.tokenizer.encode("".join(words)) == apart


def test_only_special_tokens_are_hidden(model):
    ids = [len(RANKS) + at for at in (0, 5, 11)]
    assert Detokenizer(model.tokenizer.visible_pieces()).feed(ids) == "<|tool_call_begin|>"


def test_a_grammar_reads_the_same_tokens(model):
    schema = record(a={"type": "string", "pattern": "^[中文🐦]{3}$"})
    prompt, rng = Prompt([0], grammar=json_grammar(schema, "field")), random.Random(0)
    assert model.accepts(prompt, '{"a": "中🐦文"}') and not model.accepts(prompt, '{"a": "中の文"}')
    for _ in range(10):
        constraint, ids = model.follow(prompt, ""), []
        while model.end not in (allowed := model.allowed(constraint)):
            ids.append(rng.choice(allowed))
            constraint.accept(ids[-1])
        value = json.loads(model.tokenizer.decode(ids))["a"]
        assert len(value) == 3 and set(value) <= set("中文🐦")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda lines: ["version https://git-lfs.github.com/spec/v1"], "line 1 .* base64"),
        (lambda lines: lines[:3000], "cut short"),
        (lambda lines: lines[:300] + lines[301:], "each rank once"),
        (lambda lines: [], "every byte"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, cause):
    path = save(tmp_path) / "tiktoken.model"
    path.write_text("\n".join(damage(path.read_text().splitlines())))
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(str(tmp_path)).tokenizer_json()


def test_another_familys_file_is_not_split_as_kimis(tmp_path):
    assert open_checkpoint(str(save(tmp_path, "other.Tokenizer"))).tokenizer_json() is None
