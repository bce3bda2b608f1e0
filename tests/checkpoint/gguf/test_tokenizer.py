"""A GGUF file's tokenizer against the one it was made from."""

import io
import json
from pathlib import Path

import gguf
import pytest
import sentencepiece
import tokenizers
import transformers

from tests.support.gguf_file import gguf_checkpoint
from whimbrel import LLM, SamplingParams
from whimbrel.checkpoint import open_checkpoint
from whimbrel.checkpoint.hub import locate
from whimbrel.core.errors import CheckpointError

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = (Path(__file__).parents[3] / "LICENSE").read_text()
TEXTS = [
    PROSE,
    "",
    " Hello  world!\n\n\tIt's 12345.67,   they'RE late  9\r\n",
    "naïve cafe\u0301 日本語 🦙 Привет नमस्ते",
    "def f(x):\n        return x**2  # <tag/>\n",
]


def add_byte_level(writer, description, pre):
    """Write a byte-level vocabulary to a GGUF file, as llama.cpp's converter does."""
    added = {token["id"]: token for token in description["added_tokens"]}
    names = {token: text for text, token in description["model"]["vocab"].items()}
    names |= {token: entry["content"] for token, entry in added.items()}
    kinds = {token: 3 if entry["special"] else 4 for token, entry in added.items()}
    merges = description["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([names[token] for token in range(len(names))])
    writer.add_token_types([kinds.get(token, 1) for token in range(len(names))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])


def load_tokenizer(folder, edit):
    path, _ = gguf_checkpoint(folder, "Q8_0", edit=edit, hidden_size=32, intermediate_size=32)
    return tokenizers.Tokenizer.from_str(open_checkpoint(str(path)).tokenizer_json())


def test_smollm2_with_its_template(tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    folder = locate(SMOLLM2)

    def edit(writer):
        add_byte_level(writer, json.loads((folder / "tokenizer.json").read_text()), "smollm")
        gguf.SpecialVocab(folder).add_to_gguf(writer)
        writer.add_sampling_temp(0.6)

    sizes = {"vocab_size": len(original), "hidden_size": 32, "intermediate_size": 32}
    path, _ = gguf_checkpoint(tmp_path, "Q8_0", edit=edit, **sizes)
    assert open_checkpoint(str(path)).end_tokens == {0, 2}
    messages = [{"role": "user", "content": "What is 12 × 34?"}]
    plain = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with LLM(path, device="reference") as llm:
        assert llm.default_params().temperature == 0.6
        for text in TEXTS:
            assert llm.tokenize(text) == plain.encode(text).ids
        (result,) = llm.chat(messages, SamplingParams(max_tokens=1))
    expected = original.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert result.prompt_token_ids == plain.encode(expected).ids


@pytest.mark.parametrize(("pre", "name"), [("qwen2", "Qwen2"), ("qwen35", "Qwen3_5")])
def test_qwen_as_transformers_defines_it(tmp_path, pre, name):
    original = getattr(transformers, f"{name}Tokenizer")().train_new_from_iterator(TEXTS * 3, 900)
    original.add_tokens(["<think>"])
    description = json.loads(original.backend_tokenizer.to_str())
    loaded = load_tokenizer(tmp_path, lambda writer: add_byte_level(writer, description, pre))
    for text in [*TEXTS, "a<think>b<|endoftext|>"]:
        assert loaded.encode(text).ids == original.encode(text)
    assert loaded.decode(loaded.encode("a<think>b<|endoftext|>").ids) == "a<think>b"


def test_llama3_adds_a_bos_takes_three_digits_and_prefers_whole_words(tmp_path):
    def edit(writer):
        vocab = {text: token for token, text in enumerate(["<s>", *"1234", "123", "1234", "12"])}
        model = {"vocab": vocab, "merges": ["1 2"]}
        add_byte_level(writer, {"added_tokens": [], "model": model}, "llama-bpe")
        writer.add_bos_token_id(0)

    assert load_tokenizer(tmp_path, edit).encode("1234").tokens == ["<s>", "123", "4"]


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece(tmp_path, space_prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=space_prefix,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())

    def edit(writer):
        tokens = range(len(original))
        writer.add_tokenizer_model("llama")
        writer.add_token_list([original.id_to_piece(token) for token in tokens])
        writer.add_token_scores([original.get_score(token) for token in tokens])
        writer.add_token_types([2, 3, 3] + [6 if original.is_byte(t) else 1 for t in tokens[3:]])
        writer.add_bos_token_id(1)
        writer.add_add_space_prefix(space_prefix)

    loaded = load_tokenizer(tmp_path, edit)
    for text in TEXTS:
        ids = loaded.encode(text).ids
        assert ids == original.encode(text, add_bos=True)
        assert loaded.decode(ids) == text


def test_an_unknown_pre_tokenizer_is_refused(tmp_path):
    description = {"added_tokens": [], "model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}}
    with pytest.raises(CheckpointError, match="pre 'novel' is not supported"):
        load_tokenizer(tmp_path, lambda writer: add_byte_level(writer, description, "novel"))


def test_a_missing_pre_tokenizer_is_not_guessed(tmp_path):
    description = {"added_tokens": [], "model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}}

    def edit(writer):
        add_byte_level(writer, description, "gpt-2")
        del writer.kv_data[0]["tokenizer.ggml.pre"]

    with pytest.raises(CheckpointError, match=r"has no tokenizer\.ggml\.pre"):
        load_tokenizer(tmp_path, edit)
    path, _ = gguf_checkpoint(tmp_path, "F16", "qwen2", edit)
    assert "NFC" in open_checkpoint(str(path)).tokenizer_json()  # which only Qwen's has
