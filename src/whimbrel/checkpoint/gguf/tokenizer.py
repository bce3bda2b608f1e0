"""Converts a GGUF vocabulary to the formats of tokenizer.json and tokenizer_config.json."""

from typing import NamedTuple

import msgspec
from gguf import TokenType

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.gguf.header import Header
from whimbrel.checkpoint.tiktoken_file import SPLIT_PATTERN as KIMI_PATTERN
from whimbrel.core.errors import CheckpointError


class _Splitter(NamedTuple):
    """A pre-tokenizer: how text is cut into words before merging. GGUF stores only its name."""

    patterns: tuple[str, ...]  # applied one after another
    whole_words: bool = False  # a word in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # Unicode's NFC comes first


_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_SIGNS = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}"
_QWEN35 = (  # as Qwen2's, with combining marks as letters
    rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}"
)
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}"
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}",
)
# DeepSeek-V2's words are of letters that have a case, less a few blocks of them.
_CASED = (
    r"\s?[\p{LC}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{a7fa}\x{ab30}-\x{ab68}\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]]+"
)
_MARKS = r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+"
_CJK = r"[\x{4e00}-\x{9fa5}\x{0800}-\x{4e00}\x{ac00}-\x{d7ff}]+"
_SPLITTERS = {
    name: splitter
    for names, splitter in {
        "default": _Splitter((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 phi-2 olmo": _Splitter((_GPT2,)),
        "smollm refact starcoder command-r minerva-7b": _Splitter((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 lfm2": _Splitter((_LLAMA3,), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": _Splitter((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _Splitter((rf"{_WORDS}|\p{{N}}|{_SIGNS}",), composes=True),
        "qwen35": _Splitter((_QWEN35,), composes=True),
        "glm4 glm5": _Splitter((_LLAMA3,), whole_words=True),
        "gpt-4o llama4": _Splitter((_GPT4O,), whole_words=True),
        "minimax-m2": _Splitter((_GPT4O,), composes=True),
        "tiny_aya": _Splitter((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
        "kimi-k2": _Splitter((KIMI_PATTERN,), whole_words=True),
        "deepseek-v3": _Splitter(_DEEPSEEK_V3),
        "deepseek-llm": _Splitter((r"[\r\n]", _CASED, _MARKS, r"\s+$", _CJK, r"\p{N}+")),
        "tekken pixtral": _Splitter((_TEKKEN,), whole_words=True, adds_bos=True),
        "deepseek-coder": _Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    }.items()
    for name in names.split()
}

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_ADDED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_SPECIAL_NAMES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
# GGUF keeps one EOS where generation_config.json had several, so the others go by their text.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|eot|>", "<|eom|>"),  # Llama 4
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._tokens: list[str] = header.get("tokenizer.ggml.tokens", list[str], [])
        kinds = self._per_token("token_type", TokenType.NORMAL)
        self._added = {token: kind for token, kind in enumerate(kinds) if kind in _ADDED}

    def end_tokens(self) -> list[int]:
        named = [self._special(name) for name in ("eos", "eot", "eom")]
        found = [token for token in self._added if self._tokens[token] in _ENDS]
        ends = {token for token in named + found if token is not None}
        if any(
            self._tokens[token] == "<|return|>" for token in ends
        ):  # a reply has several <|end|>
            return sorted(token for token in ends if self._tokens[token] != "<|end|>")
        return sorted(ends)

    def config(self) -> Json:
        """Return the special tokens and chat templates, as in tokenizer_config.json."""
        config: Json = {
            f"{name}_token": self._tokens[token]
            for key, name in _SPECIAL_NAMES.items()
            if (token := self._special(key)) is not None
        }
        key = "tokenizer.chat_template"
        templates = [
            {"name": name[len(key) + 1 :] or "default", "template": self._header.get(name, str)}
            for name in self._header.metadata
            if name == key or name.startswith(f"{key}.")
        ]
        return config | {"chat_template": templates} if templates else config

    def describe(self) -> str | None:
        """Return the text of a tokenizer.json, or `None` if the file has no vocabulary."""
        model = self._header.get("tokenizer.ggml.model", str, "none")
        if model in ("none", "no_vocab") or not self._tokens:
            return None
        if model not in ("gpt2", "llama", "gemma4"):
            raise CheckpointError(f"tokenizer.ggml.model {model!r} is not supported")
        ids = {text: token for token, text in enumerate(self._tokens)}
        parts = self._byte_level() if model == "gpt2" else self._sentencepiece(ids)
        parts["model"] |= {"type": "BPE", "vocab": ids}
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        # Phi-3's tokens swallow the white space after them, for which GGUF has no flag.
        is_phi3 = model == "llama" and self._header.get("general.architecture", str) == "phi3"
        parts["added_tokens"] = [
            {"id": token, "content": self._tokens[token], "special": kind != TokenType.USER_DEFINED}
            | plain
            | {"rstrip": is_phi3 and self._tokens[token] not in ("<unk>", "<s>", "<|endoftext|>")}
            for token, kind in self._added.items()
        ]
        return msgspec.json.encode(parts).decode()

    def _byte_level(self) -> Json:
        is_qwen = self._header.get("general.architecture", str) in ("qwen2", "qwen3", "qwen3moe")
        name = self._header.get("tokenizer.ggml.pre", str, "qwen2" if is_qwen else "")
        if not name:  # llama.cpp guesses, and then cuts text as the model never saw it
            raise CheckpointError(
                f"{self._header.path} has no tokenizer.ggml.pre: convert the model again, or add "
                "the key with gguf-new-metadata --pre-tokenizer (llama-bpe for Llama 3)"
            )
        if (splitter := _SPLITTERS.get(name)) is None:
            raise CheckpointError(
                f"tokenizer.ggml.pre {name!r} is not supported, only {', '.join(_SPLITTERS)}"
            )
        splits = [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
            for regex in splitter.patterns
        ]
        merges = self._header.get("tokenizer.ggml.merges", list[str])
        return {
            "normalizer": {"type": "NFC"} if splitter.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTES]},
            "model": {"merges": merges, "ignore_merges": splitter.whole_words},
            "post_processor": self._frame(splitter.adds_bos),
            "decoder": _BYTES,
        }

    def _sentencepiece(self, ids: dict[str, int]) -> Json:
        """Express SentencePiece as BPE."""
        is_ranked = self._header.get("tokenizer.ggml.model", str) == "gemma4"
        merges = (
            self._header.get("tokenizer.ggml.merges", list[str]) if is_ranked else self._merges(ids)
        )
        encode: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        decode: list[Json] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
        decode += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._header.get("tokenizer.ggml.add_space_prefix", bool, True):
            encode.append({"type": "Prepend", "prepend": "▁"})
            decode.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = self.config().get("unk_token")
        return {
            "normalizer": {"type": "Sequence", "normalizers": encode},
            "model": {"merges": merges, "byte_fallback": True, "unk_token": unknown},
            "post_processor": self._frame(adds_bos=True),
            "decoder": {"type": "Sequence", "decoders": decode},
        }

    def _merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """List every way to join two tokens, ranked by the result's score."""
        scores = self._per_token("scores", 0)
        ranked = sorted(ids, key=lambda text: (-scores[ids[text]], -len(text)))
        return [
            (text[:cut], text[cut:])
            for text in ranked
            if ids[text] not in self._added
            for cut in range(len(text) - 1, 0, -1)
            if text[:cut] in ids and text[cut:] in ids
        ]

    def _frame(self, adds_bos: bool) -> Json:
        """Build the post-processor that adds BOS and EOS around a text."""
        special, pieces = {}, {}
        for name, default in (("bos", adds_bos), ("eos", False)):
            token = self._special(name)
            wanted = self._header.get(f"tokenizer.ggml.add_{name}_token", bool, default)
            if wanted and token is not None:
                special[name] = {"id": name, "ids": [token], "tokens": [self._tokens[token]]}
                pieces[name] = {"SpecialToken": {"id": name, "type_id": 0}}
        pieces["text"] = {"Sequence": {"id": "A", "type_id": 0}}
        frame = [pieces[name] for name in ("bos", "text", "eos") if name in pieces]
        template = {"single": frame, "pair": frame, "special_tokens": special}
        return {"type": "TemplateProcessing"} | template

    def _special(self, name: str) -> int | None:
        token: int = self._header.get(f"tokenizer.ggml.{name}_token_id", int, -1)
        return token if 0 <= token < len(self._tokens) else None

    def _per_token(self, key: str, default: int) -> list[float]:
        defaults = [default] * len(self._tokens)
        values: list[float] = self._header.get(f"tokenizer.ggml.{key}", list[float], defaults)
        if len(values) != len(self._tokens):
            raise CheckpointError(f"tokenizer.ggml.{key} does not have one entry for each token")
        return values
