"""Converts Kimi's tiktoken.model to the format of tokenizer.json.

The file holds only tokens and their ranks. The split pattern and the number of reserved ids are in
the repository's Python code, which is never run, so they are stated here.
"""

from base64 import b64decode
from pathlib import Path

import msgspec

from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError
from whimbrel.core.text_file import read_text

TIKTOKEN_FILE = "tiktoken.model"

_RESERVED_IDS = 256  # for added tokens, after the ranked ones
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
SPLIT_PATTERN = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
# Byte-level vocabularies spell a byte as itself if it prints, else as the next unused character.
_SPELLING = {byte: 256 + at for at, byte in enumerate([*range(33), *range(127, 161), 173])}


def is_kimi(config: Json) -> bool:
    """Whether tokenizer_config.json names Kimi's tokenizer class. Others may split differently."""
    return "tokenization_kimi." in str(config.get("auto_map"))


def convert_tiktoken(path: Path, added: dict[int, Json]) -> str:
    """Return a tokenizer.json that gives tiktoken's ids. `added` holds the named tokens, by id."""
    ranks = _read_ranks(path)
    reserved = range(len(ranks), len(ranks) + _RESERVED_IDS)
    if outside := [id for id in added if id not in reserved]:
        raise CheckpointError(
            f"{path} has {len(ranks)} tokens, which does not fit the added token {outside[0]} in "
            "tokenizer_config.json: the file is cut short, or is another model's"
        )
    named = {id: {"content": f"<|reserved_token_{id}|>", "special": True} for id in reserved}
    return msgspec.json.encode(describe_ranks(ranks, named | added, SPLIT_PATTERN)).decode()


def describe_ranks(ranks: dict[str, int], added: dict[int, Json], pattern: str) -> Json:
    """Express a tiktoken vocabulary, in order of rank, as the content of a tokenizer.json."""
    # tiktoken joins the pair whose result has the lowest rank. A token's bytes always fall into
    # the same two parts before that, so the order among its own splits does not matter.
    merges = [
        (token[:cut], token[cut:])
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return {
        "added_tokens": [
            {"id": id, "content": token["content"], "special": bool(token.get("special")), **plain}
            for id, token in added.items()
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split | {"invert": False}, _BYTES]},
        "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": True},
        "decoder": _BYTES,
    }


def spell(token: bytes) -> str:
    """Write a token as a byte-level vocabulary does."""
    return token.decode("latin-1").translate(_SPELLING)


def _read_ranks(path: Path) -> dict[str, int]:
    """Read each token, in byte-level spelling, and its rank. The result is in order of rank."""
    pairs = []
    for number, line in enumerate(read_text(path, CheckpointError).splitlines(), 1):
        if not line:
            continue
        try:
            token, rank = line.split()
            pairs.append((int(rank), spell(b64decode(token, validate=True))))
        except ValueError:
            message = f"line {number} of {path} is not a token in base64 and its rank"
            raise CheckpointError(message) from None
    ranks = {token: rank for rank, token in sorted(pairs)}
    has_bytes = all(chr(byte).translate(_SPELLING) in ranks for byte in range(256))
    if not has_bytes or list(ranks.values()) != list(range(len(pairs))):
        raise CheckpointError(f"{path} must hold every byte, and each token and each rank once")
    return ranks
