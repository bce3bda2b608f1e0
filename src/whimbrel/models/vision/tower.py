"""A vision transformer that encodes an image in pieces, so that other work can run between them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from whimbrel.core.cache import CacheSpec
from whimbrel.core.request import MediaSpan
from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import Scope
from whimbrel.models.vision.config import VisionConfig
from whimbrel.ops.attention import Rotary, Variant
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.ops.weights import Dense

_BIDIRECTIONAL = Variant(causal=False)

Rowwise = Callable[[Tensor], Tensor]


class Patches(NamedTuple):
    """Some whole cells of an image, as a row for each patch."""

    values: Tensor  # [patches, patch_size² · 3]
    places: Array  # [patches, 2]: row and column
    grid: tuple[int, int]  # the rows and columns of patches in the whole image


class VisionLayer(NamedTuple):
    """One pre-norm transformer layer."""

    attention_norm: Norm
    qkv: Callable[[Tensor], Sequence[Tensor]]
    output: Rowwise
    mlp_norm: Norm
    mlp: Rowwise
    head_norms: tuple[Norm, ...] = ()  # of queries and of keys, before RoPE
    windowed: bool = False


class Merger(NamedTuple):
    """One output of a tower: `[patches, hidden]` after a layer → `[cells, text_hidden]`."""

    after: int
    merge: Rowwise


@dataclass(frozen=True, kw_only=True)
class Tower:
    """A vision tower with its weights on a device. Every rank has all of it."""

    ops: Backend
    config: VisionConfig
    embed: Callable[[Patches], Tensor]
    layers: Sequence[VisionLayer] = ()
    mergers: Sequence[Merger] = ()  # one for each of `config.outputs`
    heads: tuple[int, int] = (0, 0)  # of queries, and of keys and values
    head_dim: int = 0
    scale: float = 1.0
    rope_theta: float | None = None  # half of the pairs turn with the row, half with the column
    window: int = 0  # the cells along each side of a window, if any layer has them

    def work(self, keys: int) -> int:
        """About the multiplications that a layer needs for a patch that sees so many keys."""
        hidden = self.config.hidden_size
        return 2 * hidden * (2 * hidden + self.config.intermediate_size + keys)

    def encode(self, tile: MediaSpan, out: Tensor, piece_rows: int) -> Iterator[float]:
        """Write a tile's features to `out` `[tokens, outputs · text_hidden]`.

        Yields the share of the work that is done, after each pass over `piece_rows` patches.
        """
        ops, cell = self.ops, self.config.merge**2
        order, windows = _cell_order(
            (tile.end - tile.start) // tile.columns, tile.columns, self.window
        )
        patches, step = len(order) * cell, max(piece_rows // cell, 1) * cell
        pieces = [slice(at, min(at + step, patches)) for at in range(0, patches, step)]
        groups = {False: [patches], True: [cells * cell for cells in windows]}
        batches = {
            windowed: [_batch(ops, groups[windowed], rows) for rows in pieces]
            for windowed in {layer.windowed for layer in self.layers}
        }
        pages = max(each[0].pages.shape[0] for each in batches.values())
        spec = CacheSpec((2, self.heads[1], self.head_dim), ops.dtype.name)
        cache = ops.attention.allocate_cache(spec, pages)
        residual = ops.zeros((patches, self.config.hidden_size), ops.activation_dtype)
        queries = ops.zeros((patches, self.heads[0] * self.head_dim), ops.activation_dtype)
        places = patch_places(order, tile.columns, self.config.merge)
        cos_sin, targets = self._rope_table(places), ops.upload(order.astype(np.int32))

        work = [self.work(max(groups[layer.windowed])) for layer in self.layers]
        first_pass = self.work(0) // 4  # of a layer, and about the work of the embedding too
        done, total = 0, patches * (first_pass + sum(work))
        for rows in pieces:
            ops.tensor.put_rows(self.embed(self._patches(tile, places[rows])), residual[rows])
            done += (rows.stop - rows.start) * first_pass
            yield done / total
        for index, layer in enumerate(self.layers):
            passes = list(zip(pieces, batches[layer.windowed], strict=True))
            for rows, batch in passes:
                self._store(layer, residual[rows], queries[rows], cos_sin, cache, batch)
                done += (rows.stop - rows.start) * first_pass
                yield done / total
            for rows, batch in passes:
                self._finish(layer, residual[rows], queries[rows], cache, batch)
                cells = targets[rows.start // cell : rows.stop // cell]
                self._merge(index, residual[rows], out, cells)
                done += (rows.stop - rows.start) * (work[index] - first_pass)
                yield done / total

    def _patches(self, tile: MediaSpan, places: Array) -> Patches:
        size, columns = self.config.patch_size, tile.columns * self.config.merge
        image = np.frombuffer(tile.pixels, np.uint8).reshape(-1, size, columns, size, 3)
        # A table of the 256 values of each colour is far quicker than their arithmetic.
        levels = self.config.normalize(np.arange(256, dtype=np.uint8)[:, None].repeat(3, axis=1))
        levels = levels.astype(self.ops.activation_dtype)
        pixels = image[places[:, 0], :, places[:, 1]].reshape(-1, 3)
        values = np.stack([levels[:, colour][pixels[:, colour]] for colour in range(3)], axis=1)
        values = self.ops.upload(values.reshape(len(places), -1))
        return Patches(values, places, (len(image), columns))

    def _rope_table(self, places: Array) -> Tensor | None:
        if self.rope_theta is None:
            return None
        pairs = self.head_dim // 4
        frequencies = (self.rope_theta ** -(np.arange(pairs) / pairs)).astype(np.float32)
        angles = (places.astype(np.float32)[..., None] * frequencies).reshape(len(places), -1)
        return self.ops.upload(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))

    def _store(
        self,
        layer: VisionLayer,
        residual: Tensor,
        queries: Tensor,
        cos_sin: Tensor | None,
        cache: Tensor,
        batch: Batch,
    ) -> None:
        """Cache a piece's keys and values, and keep its queries until all keys are there."""
        ops, parts = self.ops, layer.qkv(self.ops.norm.rms_norm(residual, layer.attention_norm))
        q, k, v = (ops.view(part, (part.shape[0], -1, self.head_dim)) for part in parts)
        q = ops.attention.rope_store(q, k, v, Rotary(cos_sin, *layer.head_norms), cache, batch)
        ops.tensor.put_rows(ops.view(q, queries.shape), queries)

    def _finish(
        self, layer: VisionLayer, residual: Tensor, queries: Tensor, cache: Tensor, batch: Batch
    ) -> None:
        """Add a piece's attention and MLP to its `residual` stream."""
        ops = self.ops
        q = ops.view(queries, (queries.shape[0], -1, self.head_dim))
        mixed = ops.attention.attention(q, cache, batch, self.scale, _BIDIRECTIONAL)
        x = layer.output(ops.view(mixed, queries.shape))
        ops.tensor.add(layer.mlp(ops.norm.add_rms_norm(x, residual, layer.mlp_norm)), residual)

    def _merge(self, layer: int, residual: Tensor, out: Tensor, cells: Tensor) -> None:
        width = out.shape[1] // len(self.mergers)
        for index, (after, merge) in enumerate(self.mergers):
            if after == layer:
                columns = out[:, index * width : (index + 1) * width]
                self.ops.tensor.put_rows(merge(residual), columns, cells)


def _cell_order(rows: int, columns: int, window: int) -> tuple[Array, list[int]]:
    """Order an image's cells window by window, and count those in each window."""
    if not window:
        return np.arange(rows * columns), [rows * columns]
    row, column = np.divmod(np.arange(rows * columns), columns)
    owners = row // window * -(-columns // window) + column // window
    return np.argsort(owners, kind="stable"), np.bincount(owners).tolist()


def patch_places(cells: Array, columns: int, merge: int) -> Array:
    """The row and column of each patch of these cells: `[cells · merge², 2]`."""
    corners = np.stack(np.divmod(cells, columns), axis=1) * merge
    within = np.stack(np.divmod(np.arange(merge**2), merge), axis=1)
    places: Array = (corners[:, None] + within).reshape(-1, 2)
    return places


def _batch(ops: Backend, lengths: list[int], rows: slice) -> Batch:
    """The batch of the patches `rows`, where each run of `lengths` patches is a request."""
    starts = np.cumsum([0, *lengths])
    first_pages = np.cumsum([0, *(-(-length // ops.page_size) for length in lengths)])
    patches = np.arange(rows.start, rows.stop)
    owners = np.searchsorted(starts, patches, side="right") - 1
    first, end = owners[0], owners[-1] + 1
    query_starts = starts[first : end + 1].clip(rows.start, rows.stop) - rows.start
    slots = first_pages[owners] * ops.page_size + patches - starts[owners]
    tables = first_pages[first : end + 1], np.arange(first_pages[-1])
    columns = patches, slots, query_starts, lengths[first:end], *tables
    positions, slots, offsets, keys, page_starts, pages = (
        ops.upload(np.array(column, np.int32)) for column in columns
    )
    sizes = int(np.diff(query_starts).max()), max(lengths)
    return Batch(positions, positions, slots, offsets, keys, page_starts, pages, None, 0, *sizes)


def find_module(scope: Scope, spellings: Sequence[str], matrix: str) -> Scope:
    """Return the first of these modules under which `matrix` is stored, or else the first."""
    modules = [scope / name for name in spellings]
    return next((module for module in modules if (module / matrix).is_stored), modules[0])


def patch_projection(scope: Scope, config: VisionConfig, *frames: int, bias: bool) -> Rowwise:
    """Load a convolution over whole patches. One over several `frames` sees the image in each."""
    ops, hidden, size = scope.ops, config.hidden_size, config.patch_size
    kernel = np.moveaxis((scope / "weight").array(hidden, 3, *frames, size, size), 1, -1)
    offsets = (scope / "bias").array(hidden) if bias else None
    weight = ops.linear.pack([Dense(np.ascontiguousarray(kernel.reshape(hidden, -1)), offsets)])
    return lambda x: ops.linear.linear(ops.tensor.join([x] * frames[0]) if frames else x, weight)


def position_table(ops: Backend, table: Array) -> Callable[[Array], Tensor]:
    """Return a function that looks up rows of `table`, by indices on the host."""
    packed = ops.linear.pack([Dense(table)])
    return lambda rows: ops.linear.embed(ops.upload(rows.astype(np.int32)), packed)


def gelu_mlp(up: Scope, down: Scope, sizes: tuple[int, int, int], *, tanh: bool) -> Rowwise:
    """Load two biased linear layers with a GELU between them. `sizes` are the three widths."""
    inputs, inner, outputs = sizes
    first, second = Linear(up, inner, inputs, bias=True), Linear(down, outputs, inner, bias=True)
    return lambda x: second(up.ops.activation.gelu(first(x), tanh))


def join_cells(ops: Backend, x: Tensor, merge: int) -> Tensor:
    """Put each cell's patches side by side: `[patches, hidden]` → `[cells, merge² · hidden]`."""
    return ops.view(x, (x.shape[0] // merge**2, -1))


def pool_cells(ops: Backend, x: Tensor, merge: int, gain: float = 1.0) -> Tensor:
    """Take `gain` times each cell's mean: `[patches, hidden]` → float32 `[cells, hidden]`."""
    hidden, joined = x.shape[1], join_cells(ops, x, merge)
    total = ops.zeros((joined.shape[0], hidden), np.float32)
    for at in range(0, joined.shape[1], hidden):
        ops.tensor.add(joined[:, at : at + hidden], total)
    factors = np.full((joined.shape[0], 1), gain / merge**2, np.float32)
    return ops.tensor.scale_rows(total, ops.upload(factors))
