"""Gemma 4's forward pass."""

from whimbrel.layers.scope import Scope
from whimbrel.models.base import Tap
from whimbrel.models.decoder import Decoder, DecoderConfig
from whimbrel.models.gemma4.layers import LayerOutput, PerLayerEmbedding
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class Gemma4Decoder(Decoder):
    """A decoder whose layers each scale the residual stream, and may have an input of their own.

    Those inputs are `width` wide, and come from a table of `vocab` rows. The layers after the last
    one that writes a cache run only on the rows that need logits.
    """

    def __init__(self, config: DecoderConfig, scope: Scope, vocab: int, width: int) -> None:
        super().__init__(config, scope)
        body, specs = scope / "model", config.layers
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self._width, self._per_layer = width, None
        if width:
            self._per_layer = PerLayerEmbedding(body, vocab, hidden, len(specs), width, eps)
        self._outputs = [
            LayerOutput(body / "layers" / index, hidden, width, eps) for index in range(len(specs))
        ]
        self._last_writer = max(i for i, spec in enumerate(specs) if spec.cache_of is None)

    def __call__(self, batch: Batch, tap: Tap | None = None) -> Tensor:
        ops, batch, width = self._ops, batch.fresh(), self._width
        x, residual, scalar = None, self._embed_batch(batch), 1.0
        inputs = self._per_layer(batch.tokens, residual) if self._per_layer else None
        last = len(self._blocks) - 1
        drops_rows = self._last_writer if batch.output_queries and not tap else last
        for index, (block, output) in enumerate(zip(self._blocks, self._outputs, strict=True)):
            x = block.norm_input(x, residual, scalar)
            if tap:
                tap(index, residual)
            rows = batch.output_rows if index == drops_rows else None
            x, residual = block.run_branches(x, residual, batch, rows)
            if rows is not None:
                batch = batch.for_outputs() if index < last else batch
                inputs = None if inputs is None else ops.tensor.take_rows(inputs, rows)
            own = None if inputs is None else inputs[:, index * width : (index + 1) * width]
            # The branch becomes the residual stream, to which the old stream is still to be added.
            x, residual, scalar = residual, output(x, residual, own), output.scalar
        return ops.norm.add_rms_norm(x, residual, self._norm, scalar)
