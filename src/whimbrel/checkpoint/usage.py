"""Tracks which stored tensors were read. An unread one usually means another architecture."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate

# What published checkpoints carry that takes no part in computing logits from text.
_HARMLESS = re.compile(
    r"""
      (^|\.)rotary_emb\.(inv_freq|cos_cached|sin_cached)$  # RoPE's tables, which we compute
    | \.attn_rot_embd(\.weight)?$                          # the same in GGUF
    | [._](input|input_global|activation|act|output)_(scale|zero_point)$  # for rounding inputs
    | \.(q|k|v|kv|prob)_(scale|zero_point)$                # for rounding attention and its cache
    | \._extra_state$                                      # Transformer Engine's training state
    | ^model\.(vision_resampler\.|image_newline$)          # LLaVA's, beside a plain model
    | ^(model\.)?(medusa_head|v_head)\.                    # a draft, and the value head of PPO
    """,
    re.VERBOSE,
)
# Towers and drafts, which a model may run without.
OPTIONAL_PART = re.compile(
    r"""
    (model\.)?
    ( vision_tower | vision_model | visual | multi_modal_projector | mm_projector | connector
    | audio_tower | embed_audio | embed_vision | vision_embedder  # Gemma 4's
    | mtp | mtp_layers
    )\.
    """,
    re.VERBOSE,
)


class Usage:
    """The names of the tensors that were read, and of the modules that may be skipped."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._skipped: set[str] = set()

    def note(self, name: str) -> None:
        self._read.add(name)

    def skip(self, module: str) -> None:
        """Allow the tensors under `module` to go unread, as long as none of them is read."""
        self._skipped.add(module)

    def unused(self, names: Iterable[str]) -> list[str]:
        """Return the names that were not read, and are not harmless, optional or skipped."""
        unread = (name for name in names if name not in self._read)
        left = [
            name for name in unread if not (_HARMLESS.search(name) or OPTIONAL_PART.match(name))
        ]
        if not left:
            return []
        skipped = self._skipped.difference(*map(_modules, self._read))
        return [name for name in left if skipped.isdisjoint(_modules(name))]


def _modules(name: str) -> Iterator[str]:
    """Yield the dotted prefixes of a name: `a`, `a.b` and `a.b.c` for `a.b.c`."""
    return accumulate(name.split("."), "{}.{}".format)
