"""Refuses config keys that change a model's arithmetic, in a family that does not build them.

Most options come with tensors of their own, and loading refuses a tensor that goes unused. The
keys here have none, so nothing else would notice them.
"""

import json
from collections.abc import Collection, Mapping

from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError

Options = Mapping[str, tuple[object, ...]]
"""The values that each key may have. A key may always be absent or null."""

_NEUTRAL: Options = {
    "alibi": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attention_value_scale": (1,),
    "attn_logit_softcapping": (0,),
    "clip_qkv": (0,),
    "dual_chunk_attention_config": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "llama_4_scaling": (),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "position_embedding_type": ("rope",),
    "residual_multiplier": (1,),
    "rope_interleave": (False,),
    "rope_interleaved": (False,),
    "rotary_dim": (),
    "rotary_pct": (1,),
    "scale_emb": (1,),
    "scale_embedding": (False,),
    "swiglu_limit": (0,),
    "use_bidirectional_attention": (False,),
    "use_parallel_block": (False,),
}
_NEUTRAL_ROUTING: Options = {
    "n_group": (1,),
    "norm_topk_prob": (True,),
    "routed_scaling_factor": (1,),
    "scoring_func": ("softmax",),
}


def check_options(
    config: Json, fields: Collection[str], fixed: Options, *, has_experts: bool
) -> None:
    """Refuse a value that a family, with these `fields` and `fixed` options, would ignore."""
    known = {**_NEUTRAL, **(_NEUTRAL_ROUTING if has_experts else {})}
    unread = {key: values for key, values in known.items() if key not in fields}
    for key, values in {**unread, **fixed}.items():
        if config.get(key) not in (None, *values):
            only = f", only {' or '.join(map(json.dumps, values))}" if values else ""
            raise CheckpointError(
                f"config.json: {key} {json.dumps(config[key]):.60} is not supported "
                f"in this family{only}"
            )
