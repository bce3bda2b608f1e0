"""SigLIP: a plain vision transformer over square images, with a table of positions."""

from typing import Literal

from whimbrel.layers.linear import Linear, Projections
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.models.base import LayerCount, Size
from whimbrel.models.vision.config import VisionConfig
from whimbrel.models.vision.tower import (
    Merger,
    Patches,
    Rowwise,
    Tower,
    VisionLayer,
    gelu_mlp,
    patch_projection,
    position_table,
)
from whimbrel.ops.tensor import Tensor


class SiglipVision(VisionConfig, frozen=True, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 12
    patch_size: Size = 16
    image_size: Size = 224
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @property
    def side(self) -> int:
        """The patches along each side of a tile. Any pixels past the last are not read."""
        return self.image_size // self.patch_size

    @property
    def most_tokens(self) -> int:
        return (self.side // self.merge) ** 2

    def __post_init__(self) -> None:
        if not self.merge or self.side % self.merge or not self.side:
            raise ValueError("image_size is not a whole number of merged patches")

    def build_siglip(self, scope: Scope, connector: Rowwise) -> Tower:
        """Load the tower under `scope`. `connector` merges its normed output."""
        ops, hidden, heads = scope.ops, self.hidden_size, self.num_attention_heads
        project = patch_projection(scope / "embeddings.patch_embedding", self, bias=True)
        table = (scope / "embeddings.position_embedding.weight").array(self.side**2, hidden)
        positions = position_table(ops, table)
        kind = NormKind(self.layer_norm_eps, centered=True, biased=True)
        last_norm, depth = (scope / "post_layernorm").norm(hidden, kind), self.num_hidden_layers

        def embed(patches: Patches) -> Tensor:
            x = project(patches.values)
            ops.tensor.add(positions(patches.places @ (self.side, 1)), x)
            return x

        return Tower(
            ops=ops,
            config=self,
            embed=embed,
            layers=[self._layer(scope / "encoder.layers" / index, kind) for index in range(depth)],
            mergers=[Merger(depth - 1, lambda x: connector(ops.norm.rms_norm(x, last_norm)))],
            heads=(heads, heads),
            head_dim=hidden // heads,
            scale=(hidden // heads) ** -0.5,
        )

    def _layer(self, layer: Scope, kind: NormKind) -> VisionLayer:
        hidden, attention = self.hidden_size, layer / "self_attn"
        parts = [(attention / f"{name}_proj").matrix(hidden, hidden, bias=True) for name in "qkv"]
        sizes = hidden, self.intermediate_size, hidden
        return VisionLayer(
            (layer / "layer_norm1").norm(hidden, kind),
            Projections(layer, parts),
            Linear(attention / "out_proj", hidden, hidden, bias=True),
            (layer / "layer_norm2").norm(hidden, kind),
            gelu_mlp(layer / "mlp.fc1", layer / "mlp.fc2", sizes, tanh=True),
        )
