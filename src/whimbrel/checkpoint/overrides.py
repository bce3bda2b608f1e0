"""Applies `--hf-overrides` to a config."""

from whimbrel.checkpoint.base import Json

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # transformers' old and new name
_OUTER_KEYS = ("model_type", "architectures", "quantization_config")


def overridden(config: Json, overrides: Json) -> Json:
    """Merge `overrides` into `config`, object by object.

    A multimodal model reads only its `text_config`, so the text model's keys go there too.
    """
    merged = _merged(config, overrides)
    if isinstance(merged.get("text_config"), dict):
        shared = {
            key: value
            for key, value in overrides.items()
            if key not in _OUTER_KEYS and not key.endswith("_config")
        }
        merged["text_config"] = _merged(merged["text_config"], shared)
    return merged


def _merged(old: Json, new: Json) -> Json:
    merged = dict(old)
    rope = next((key for key in _ROPE_KEYS if isinstance(old.get(key), dict)), None)
    for key, value in new.items():
        if key in _ROPE_KEYS and rope:  # under both names, one would hide the other
            key = rope
            if value is None:  # no scaling, which leaves the base alone
                kept = ("rope_theta", "partial_rotary_factor")
                merged[key] = {name: old[key][name] for name in kept if name in old[key]}
                continue
        elif key == "rope_theta" and rope and key in merged[rope]:
            merged[rope] = merged[rope] | {key: value}
        elif key in ("type", "rope_type") and merged.keys() & {"type", "rope_type"}:
            merged |= {name: value for name in ("type", "rope_type") if name in merged}
        both_objects = isinstance(merged.get(key), dict) and isinstance(value, dict)
        merged[key] = _merged(merged[key], value) if both_objects else value
    return merged
