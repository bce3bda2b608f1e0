"""From tokens to text, however they arrive."""

import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers

from tests.support import toy
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.errors import RequestError
from whimbrel.core.request import EngineOutput, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.frontend.request_state import RequestState
from whimbrel.text.detokenizer import Detokenizer
from whimbrel.text.tokenizer import Tokenizer


def sentencepiece_style():
    """Build a tokenizer with a mark for spaces, and byte tokens for what its vocabulary lacks."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a", "ab"]
    vocabulary = {name: id for id, name in enumerate(names)}
    inner = tokenizers.Tokenizer(
        models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True)
    )
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return inner


@pytest.fixture(scope="module")
def smol():
    return tokenizers.Tokenizer.from_str(open_checkpoint(toy.SMOLLM, "dummy").tokenizer_json())


def test_any_tokens_decode_as_the_tokenizers_package_decodes_them(smol):
    ours, rng = Tokenizer(smol.to_str()), random.Random(0)
    everything = list(range(smol.get_vocab_size()))
    assert ours.decode(everything) == smol.decode(everything, skip_special_tokens=False)
    for _ in range(200):
        ids = rng.choices(range(300), k=12)  # special tokens and single bytes
        detokenizer = Detokenizer(ours.visible_pieces())
        text = "".join(detokenizer.feed([id]) for id in ids) + detokenizer.feed([], last=True)
        assert text == smol.decode(ids, skip_special_tokens=True)


def test_sentencepiece_drops_only_the_space_that_it_added():
    ours = Tokenizer(sentencepiece_style().to_str())
    text = "ab  a🐦 b"
    ids = ours.encode(text)
    assert ours.decode(ids) == text
    for drops, wanted in ((True, text), (False, f" {text}")):
        detokenizer = Detokenizer(ours.pieces, drops_space=drops)
        assert "".join(detokenizer.feed([id]) for id in ids) == wanted


def test_long_texts(smol):
    ours, text = Tokenizer(smol.to_str()), Path(__file__).read_text("utf-8") * 50
    ids = smol.encode(text).ids
    assert ours.encode(text) == ids
    assert not ours.is_far_longer(text, len(ids)) and ours.is_far_longer(text, 100)
    with pytest.raises(RequestError, match="character 2"):
        ours.encode("ab\ud800")


def test_stop_strings_cut_the_same_however_tokens_are_grouped():
    words = ["a", "b", "ab", "ba", "aab", "é"]
    pieces = {id: word.encode() for id, word in enumerate(words)} | {6: b"\xc3", 7: b"\xa9"}
    rng = random.Random(0)
    for _ in range(1000):
        ids = [id for it in rng.choices(range(7), k=10) for id in ([6, 7] if it == 6 else [it])]
        stops = ["".join(rng.choices("abé", k=rng.randint(2, 6))) for _ in range(3)]
        whole = b"".join(map(pieces.get, ids)).decode()
        hits = [(at + len(stop), at) for stop in stops if (at := whole.find(stop)) >= 0]

        answer = RequestState(Request(0, [0], SamplingParams(stop=stops)), Detokenizer(pieces))
        text, rest = "", ids
        while not answer.finish_reason:
            count = rng.randint(1, 4)
            group, rest = rest[:count], rest[count:]
            answer.feed(EngineOutput(0, group, 0, finish_reason=None if rest else "length"))
            text += answer.read()
        assert (text, answer.finish_reason) == (
            (whole[: min(hits)[1]], "stop") if hits else (whole, "length")
        )
        if hits:  # the last token is the one that completed it
            before = b"".join(map(pieces.get, answer.tokens[:-1])).decode(errors="ignore")
            assert len(before) < min(hits)[0]
