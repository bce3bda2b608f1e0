"""Encodes images as the scheduler plans, and hands their features to the forward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from whimbrel.core.step import Encoding, StepPlan
from whimbrel.layers.rope import MultiRope
from whimbrel.models.vision.tower import Tower
from whimbrel.ops.batch import Batch, ImageRows
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.runner.inputs import Inputs
from whimbrel.runner.page_tables import PageTables


@dataclass(frozen=True)
class Vision:
    """A loaded tower, with what the text model needs for its features."""

    tower: Tower
    width: int  # of a token's features
    piece_rows: int  # the patches that the tower runs at a time
    mrope: MultiRope | None = None
    # With M-RoPE: the model's table. Its rows from `first_spare` on are free for image tokens.
    cos_sin: Tensor | None = None
    first_spare: int = 0


class ImageRunner:
    """Holds the features of recent images, and the one encoding that is under way."""

    def __init__(self, vision: Vision, page_tables: PageTables) -> None:
        self.vision, self._ops, self._page_tables = vision, vision.tower.ops, page_tables
        self._features: dict[bytes, Tensor] = {}
        self._pieces: Iterator[float] = iter(())

    def encode(self, encodings: Sequence[Encoding]) -> None:
        vision = self.vision
        for _, span, key, share, kept in encodings:
            if kept is not None:
                self._features = {key: self._features[key] for key in kept}
                shape = span.end - span.start, vision.width
                self._features[key] = out = self._ops.zeros(shape, self._ops.activation_dtype)
                self._pieces = vision.tower.encode(span, out, vision.piece_rows)
            for done in self._pieces:
                if share <= done and share < 1:
                    break

    def attach(self, plan: StepPlan, inputs: Inputs) -> Inputs:
        """Return `inputs` with the features of its image tokens, and give those their positions."""
        ops, chunks, batch, images = self._ops, plan.chunks, inputs.batch, []
        stand_in = self.vision.tower.config.stand_in_token
        for index, first_row in enumerate(accumulate(chunks.lengths[:-1], initial=0)):
            request, start = plan.requests[index], chunks.starts[index]
            for span in request.media:
                first, end = max(span.start, start), min(span.end, start + chunks.lengths[index])
                if first >= end:
                    continue
                rows = slice(first_row + first - start, first_row + end - start)
                cells = slice(first - span.start, end - span.start)
                features = self._features[plan.image_keys[request.id, span.digest]]
                bounds = (ops.upload(np.array(it, np.int32)) for it in ([0, end - first], [end]))
                images.append(ImageRows(rows, features[cells], index, *bounds))
                if stand_in is not None:
                    ops.write(batch.tokens[rows], np.full(end - first, stand_in, np.int32))
                if self.vision.mrope:
                    owner, place = np.array([[chunks.req_indices[index]], [span.start]])
                    (corner,) = self._page_tables.positions(owner, place)
                    row, column = np.divmod(np.arange(cells.start, cells.stop), span.columns)
                    self._place(batch, rows, corner + np.stack([0 * row, row, column]))
        return replace(inputs, batch=replace(batch, images=tuple(images)))

    def _place(self, batch: Batch, rows: slice, positions: Array) -> None:
        """Give `rows` three `positions` each, by pointing them at spare rows of RoPE's table."""
        vision = self.vision
        assert vision.mrope and vision.cos_sin is not None
        first, end = vision.first_spare + rows.start, vision.first_spare + rows.stop
        self._ops.write(vision.cos_sin[first:end], vision.mrope.table(positions))
        self._ops.write(batch.positions[rows], np.arange(first, end, dtype=np.int32))
