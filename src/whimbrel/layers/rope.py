"""Rotary position embeddings (RoPE): their config keys, and their table of cosines and sines."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
import numpy as np

from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array

Positive = Annotated[float, msgspec.Meta(gt=0)]

# `type` is read under its newer name. M-RoPE's keys are for `MultiRope`: text does not need them.
_HARMLESS = ("type", "finetuned", "mrope_section", "mrope_interleaved")
_NEUTRAL = {"extrapolation_factor": 1, "llama_4_scaling_beta": 0}  # values that do nothing


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """A model's RoPE settings, under the names of transformers' `rope_parameters`."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional", "longrope"] = (
        "default"
    )
    rope_theta: Positive
    max_position_embeddings: int
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=0)]
    factor: Positive = 1.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    divisors: tuple[Positive, ...] | None = None  # one for each pair's frequency, from GGUF
    gain: Positive = 1.0  # multiplies the amplitude, from GGUF
    # proportional: its `partial_rotary_factor`. Pairs span the whole head, and this share rotates.
    proportion: float = 1.0
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # YaRN
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    # Multiplies the default `attention_factor`, as in vLLM. transformers ignores it, but in
    # DeepSeek-R1-0528-Qwen3-8B it is exactly that default's inverse, so it is meant to apply.
    attn_factor: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    # LongRoPE: a divisor for each pair, in requests up to the original length and in longer ones.
    short_factor: tuple[Positive, ...] | None = None
    long_factor: tuple[Positive, ...] | None = None

    @property
    def context(self) -> int:
        """The context length. YaRN is often added without raising `max_position_embeddings`."""
        stretched = int(self.original_max_position_embeddings * self.factor)
        return max(self.max_position_embeddings, stretched if self.rope_type == "yarn" else 0)

    @property
    def score_factor(self) -> float:
        """The factor on DeepSeek's attention scores, which applies on top of `amplitude`."""
        stretch = math.log(max(self.factor, 1)) if self.rope_type != "default" else 0
        return (1 + 0.1 * self.mscale_all_dim * stretch) ** 2

    def rotary_dim(self, head_dim: int) -> int:
        """The number of a head's leading values that are rotated."""
        return int(head_dim * self.partial_rotary_factor)

    def table(self, positions: Array, width: int) -> Array:
        """Compute float32 `[positions, width]`: the cosines, then the sines.

        LongRoPE's table has the short frequencies for the original length. The long ones follow,
        and start again from position 0.
        """
        frequencies = self._frequencies(width, self.short_factor or self.divisors)
        if self.long_factor:
            is_long = positions >= (original := self.original_max_position_embeddings)
            positions = np.where(is_long, positions - original, positions)
            longer = self._frequencies(width, self.long_factor)
            frequencies = np.where(is_long[:, None], longer, frequencies)
        # Float32 angles, as in training: far positions then round the way the model knows them.
        angles = positions[:, None] * frequencies
        table: Array = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        table *= self.amplitude
        return table

    def _frequencies(self, head_dim: int, divisors: tuple[float, ...] | None) -> Array:
        pair = np.arange(head_dim // 2)
        plain = self.rope_theta ** (-2.0 * pair / head_dim)
        rotations = plain * self.original_max_position_embeddings / (2 * math.pi)
        stretched: Array | float  # 0 keeps a pair's frequency, 1 divides it by the factor
        match self.rope_type:
            case "default" | "longrope":
                stretched = 0.0
            case "linear" | "proportional":
                stretched = 1.0
            case "llama3":
                stretched = 1 - _ramp(rotations, self.low_freq_factor, self.high_freq_factor)
            case "yarn":
                stretched = _ramp(pair, *self._yarn_pairs(head_dim))
        frequencies: Array = plain * (1 - stretched + stretched / self.factor)
        if self.rope_type == "proportional":
            frequencies[int(self.proportion * head_dim // 2) :] = 0
        frequencies /= np.array(divisors or 1)
        return frequencies.astype(np.float32)

    def _yarn_pairs(self, head_dim: int) -> tuple[float, float]:
        """Find the pairs that rotate `beta_fast` and `beta_slow` times in the original context."""
        low, high = (
            head_dim
            / 2
            * math.log(self.original_max_position_embeddings / (2 * math.pi * rotations))
            / math.log(self.rope_theta)
            for rotations in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, head_dim - 1)

    @property
    def amplitude(self) -> float:
        """The factor on the cosines and sines."""
        is_stretched = self.rope_type in ("yarn", "longrope")
        return self.gain * (self._stretched_amplitude() if is_stretched else 1.0)

    def _stretched_amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type == "longrope":
            original = max(self.original_max_position_embeddings, 2)
            return math.sqrt(1 + math.log(max(self.factor, 1), original))
        rise = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attn_factor * (1 + rise * self.mscale) / (1 + rise * self.mscale_all_dim)
        return self.attn_factor * (1 + rise)


class MultiRope(NamedTuple):
    """M-RoPE: a token has positions in time, rows and columns, and each pair turns with one."""

    rope: Rope
    axes: tuple[int, ...]  # for each pair

    @classmethod
    def of(cls, rope: Rope, width: int, section: tuple[int, int, int], interleaved: bool) -> Self:
        """Deal `width / 2` pairs among the axes, as `mrope_section` counts them."""
        if interleaved:
            return cls(rope, tuple(i % 3 * (i < 3 * section[i % 3]) for i in range(width // 2)))
        if 2 * sum(section) != width:
            raise CheckpointError(f"mrope_section does not add up to the {width // 2} pairs")
        return cls(rope, tuple(np.repeat(range(3), section).tolist()))

    def table(self, positions: Array) -> Array:
        """Compute rows of `Rope.table` for `positions` `[3, tokens]`."""
        first, width = positions.min(), 2 * len(self.axes)
        plain = self.rope.table(np.arange(first, positions.max() + 1, dtype=np.float32), width)
        return np.take_along_axis(plain, positions[list(self.axes * 2)].T - first, axis=0)


def read_rope(
    config: Mapping[str, Any],
    theta: float,
    positions: int,
    rotary_factor: float | None = None,
    *,
    has_longrope: bool = False,
) -> Rope:
    """Gather the settings from a config's top level, `rope_parameters` and `rope_scaling`.

    The other arguments are the family's defaults. Without a `rotary_factor`, the family rotates
    whole heads, and any other `partial_rotary_factor` is refused. So is LongRoPE in a family
    that does not have it, since it needs `ModelConfig.rope_switch`.
    """
    fields: dict[str, Any] = {"rope_theta": theta, "max_position_embeddings": positions}
    fields["partial_rotary_factor"] = rotary_factor or 1.0
    top = (*fields, "original_max_position_embeddings")
    fields |= {key: config[key] for key in top if config.get(key) is not None}
    for key in ("rope_parameters", "rope_scaling"):
        group = config.get(key) or {}
        if not isinstance(group, dict) or any(isinstance(v, dict) for v in group.values()):
            raise CheckpointError(f"config.json: {key} must be one flat object")
        group = {"rope_type": group.get("type")} | group
        fields |= {name: value for name, value in group.items() if value is not None}
    if fields.get("rope_type") == "mrope":
        fields["rope_type"] = "default"
    for name in fields.keys() - {*Rope.__struct_fields__, *_HARMLESS}:
        if fields[name] != _NEUTRAL.get(name):
            raise CheckpointError(f"config.json: the RoPE setting {name!r:.60} is not supported")
    fields.setdefault("original_max_position_embeddings", fields["max_position_embeddings"])
    try:
        rope = msgspec.convert(fields, Rope, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"config.json has unsupported RoPE settings: {error}") from error
    if (is_longrope := rope.rope_type == "longrope") and not has_longrope:
        raise CheckpointError("config.json: the RoPE type longrope is not supported in this family")
    if not is_longrope == bool(rope.short_factor) == bool(rope.long_factor):
        raise CheckpointError("config.json: longrope goes with both short_factor and long_factor")
    if rope.rope_type == "proportional":
        share = rope.partial_rotary_factor
        return msgspec.structs.replace(rope, proportion=share, partial_rotary_factor=1.0)
    if rope.partial_rotary_factor != 1 and not rotary_factor:
        raise CheckpointError("config.json: a partial_rotary_factor other than 1 is not supported")
    if "factor" not in fields and rope.rope_type != "default":
        if rope.rope_type not in ("yarn", "longrope"):
            raise CheckpointError(f"config.json: {rope.rope_type} RoPE needs a factor")
        factor = rope.max_position_embeddings / rope.original_max_position_embeddings
        rope = msgspec.structs.replace(rope, factor=factor)
    return rope


def rope_groups(config: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the `rope_parameters` of the full layers, and those of the windowed layers."""
    both = config.get("rope_parameters")
    both = both if isinstance(both, dict) else {}
    # Some releases of transformers save a flat group's defaults beside the two.
    given = {name for name, value in both.items() if value not in (None, "default")}
    if unknown := given - {"full_attention", "sliding_attention"}:
        raise CheckpointError(
            f"config.json: rope_parameters has {min(unknown)!r:.60}, where this family needs "
            "full_attention and sliding_attention"
        )
    return both.get("full_attention"), both.get("sliding_attention")


def _ramp(values: Array, low: float, high: float) -> Array:
    ramp: Array = np.clip((values - low) / (high - low or 1e-3), 0, 1)
    return ramp
