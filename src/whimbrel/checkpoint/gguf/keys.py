"""Typed access to the GGUF keys under a file's architecture."""

from typing import Annotated, Any

import msgspec

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.gguf.header import Header
from whimbrel.core.errors import CheckpointError

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
LayerCount = Annotated[int, msgspec.Meta(gt=0, le=4096)]


class Keys:
    """The keys `ARCHITECTURE.*` of a header. Any that goes unread is refused afterwards."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.architecture: str = header.get("general.architecture", str)

    def get(self, key: str, kind: Any = Size, default: Any = ...) -> Any:
        """Return the value of a key, checked to be a `kind`. Without a default, it is required."""
        return self.header.get(f"{self.architecture}.{key}", kind, default)

    def renamed(self, names: dict[str, str], kind: Any = int) -> Json:
        """Read optional keys under their new names. In GGUF, 0 usually means unset."""
        found = ((name, self.get(key, kind, None)) for key, name in names.items())
        return {name: value for name, value in found if value}

    def ignore(self, *keys: str) -> None:
        """Accept keys that the tensors, or other keys, make needless."""
        for key in keys:
            self.get(key, object, None)

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a key that is given with another value."""
        if (value := self.get(key, object, allowed[0])) not in allowed:
            raise self.unsupported(key, value)

    def unsupported(self, key: str, value: object) -> CheckpointError:
        return CheckpointError(
            f"{self.header.path}: {self.architecture}.{key:.100} {value!r:.40} is not supported"
        )

    @property
    def layers(self) -> range:
        """The layers of the model itself. Its MTP layers follow them."""
        return range(self.get("block_count", LayerCount) - self.mtp_layers)

    @property
    def mtp_layers(self) -> int:
        count: int = self.get("nextn_predict_layers", Count, 0)
        return count

    def per_layer(self, key: str, default: Any = ...) -> list[int]:
        """Read a number that is given once for all layers, or once for each."""
        value = self.get(key, Count | list[Count | bool], default)
        values = value if isinstance(value, list) else [value] * len(self.layers)
        if len(values) < len(self.layers):
            raise CheckpointError(f"{self.header.path}: {key} does not name every layer")
        return [int(each) for each in values[: len(self.layers)]]

    def has(self, layer: int, tensor: str) -> bool:
        return f"blk.{layer}.{tensor}" in self.header.tensors

    def any_has(self, tensor: str) -> bool:
        return any(self.has(layer, tensor) for layer in self.layers)

    def windows(self, period: int) -> Json:
        """Read the sliding window and its layers. By default, every `period`-th layer is full."""
        window = self.get("attention.sliding_window", Count, 0)
        pattern = self.get(key := "attention.sliding_window_pattern", Size | list[Any], period)
        if isinstance(pattern, list):
            slides = self.per_layer(key)
        else:
            slides = [(layer + 1) % pattern for layer in self.layers]
        kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
        return {"sliding_window": window or None, "layer_types": kinds}

    def rotary_share(self, head_dim: int) -> Json:
        """Read how much of a head RoPE rotates."""
        rotated = self.get("rope.dimension_count", Size, head_dim)
        # With half a value to spare, rounding the product down gives `rotated` again.
        return {"partial_rotary_factor": min((rotated + 0.5) / max(head_dim, 1), 1.0)}
