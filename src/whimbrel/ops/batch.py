"""The one ragged batch that every forward pass takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from whimbrel.core.cache import CacheKind
from whimbrel.ops.tensor import Array, Tensor


class DpMetadata(NamedTuple):
    """What the data-parallel replicas have agreed on for a forward pass."""

    tokens: tuple[int, ...]  # each has at most so many
    recorded: bool  # if so, no size may depend on what the tensors hold


class MicroBatch(NamedTuple):
    """One of two parts of a batch, as far as it differs from the whole. A request may span both."""

    tokens: slice
    requests: slice
    query_starts: Tensor
    key_lengths: Tensor
    spans: tuple[tuple[int, int], ...]
    dp_metadata: DpMetadata


class GroupPages(NamedTuple):
    """Where a batch's entries are in one cache group. The fields are as in `Batch`.

    A state or an encoder's output has no entry for each token: `slots` holds its first page.
    """

    slots: Tensor
    page_starts: Tensor
    pages: Tensor
    key_lengths: Tensor | None = None  # with `max_keys`, if the keys are not the requests' tokens
    max_keys: int | None = None


class OutputQueries(NamedTuple):
    """A batch's output rows, each as a request of one query. The fields are as in `Batch`."""

    positions: Tensor
    query_starts: Tensor
    key_lengths: Tensor
    page_starts: Mapping[CacheKind, Tensor]


class ImageRows(NamedTuple):
    """The rows of a batch that are tokens of one image."""

    rows: slice
    features: Tensor  # [rows, outputs · hidden]: embeddings, then what each first layer adds
    request: int  # its index in the batch
    # These rows as a request of their own, whose keys end with the last of them.
    query_starts: Tensor
    key_lengths: Tensor


@dataclass(frozen=True)
class Batch:
    """The tokens of all requests, packed along one axis. Every tensor is int32.

    Prefill, decode and their mix differ only in the numbers. A request's queries are the last of
    its keys: with 5 keys and 2 queries, they see 4 and 5 keys. Key `j` of request `r` is row
    `j % page_size` of page `pages[page_starts[r] + j // page_size]`.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], for RoPE; with LongRoPE, see `Capacity.rope_switch`
    slots: Tensor  # [tokens], page · page_size + row: where each token's key is stored
    query_starts: Tensor  # [requests + 1], offsets into `tokens`
    key_lengths: Tensor  # [requests], this step's tokens included
    page_starts: Tensor  # [requests + 1], offsets into `pages`, in any order; the last is unused
    pages: Tensor  # the page tables; what lies between and after them is unspecified
    output_rows: Tensor | None  # [outputs], the rows that need logits; None for all, in order

    # What the host knows without asking the device. A recording keeps the values it was made with.
    decodes: int  # the leading requests that have exactly one query
    max_queries: int  # no request has more queries
    max_keys: int  # nor more keys

    # Each request's cached and new tokens, as bounds. Only in a step that is not recorded.
    spans: tuple[tuple[int, int], ...] = ()

    # [tokens], for trees. Bit i hides from a token the key stored i + 1 places before its own, so
    # its position is its place less the bits that are set. None, or 0, hides nothing.
    masks: Tensor | None = None
    # The fields above are those of the full group. Without `groups`, they serve every cache.
    groups: Mapping[CacheKind, GroupPages] = field(default_factory=dict)
    output_queries: OutputQueries | None = None  # if `output_rows` are all requests' last rows
    dp_metadata: DpMetadata | None = None  # if there are other replicas
    micro_batches: tuple[MicroBatch, ...] = ()  # two, if they are to overlap
    images: tuple[ImageRows, ...] = ()  # only in a step that is not recorded
    # What layers work out once for a forward pass.
    memo: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def fresh(self) -> "Batch":
        """The same tensors, with an empty memo."""
        return replace(self)

    def for_outputs(self) -> "Batch":
        """The output rows alone, as decodes, for layers that read KV caches and write none.

        `tokens`, `slots` and `output_rows` stay those of the whole batch.
        """
        assert self.output_queries
        positions, query_starts, key_lengths, starts = self.output_queries
        return replace(
            self,
            positions=positions,
            query_starts=query_starts,
            key_lengths=key_lengths,
            page_starts=starts["full"],
            decodes=positions.shape[0],
            max_queries=1,
            spans=(),
            images=(),
            groups={k: group._replace(page_starts=starts[k]) for k, group in self.groups.items()},
        )

    def for_image(self, image: ImageRows) -> "Batch":
        """One image's rows alone, for attention. Fields with an entry for each token are stale."""
        return replace(
            self,
            query_starts=image.query_starts,
            key_lengths=image.key_lengths,
            page_starts=self.page_starts[image.request : image.request + 2],
            decodes=0,
            max_queries=image.rows.stop - image.rows.start,
            spans=(),
        )

    def for_group(self, kind: CacheKind) -> "Batch":
        """The same queries, with the slots and pages of one cache group."""
        if kind == "full" or not self.groups:
            return self
        if kind not in self.memo:
            given = self.groups[kind]._asdict().items()
            own = {name: value for name, value in given if value is not None}
            self.memo[kind] = replace(self, **own, groups={})
        view: Batch = self.memo[kind]
        return view

    def token_groups(self) -> list["Batch"]:
        """The batch for each cache group that has a slot for every token."""
        return [self, self.for_group("window")] if "window" in self.groups else [self]


def whole_request(
    upload: Callable[[Array], Tensor], pages: Sequence[int], page_size: int, length: int
) -> Batch:
    """A batch of one request in `pages`, with `length` tokens that are all new and all zero."""
    positions = np.arange(length)
    slots = np.array(pages)[positions // page_size] * page_size + positions % page_size
    columns = 0 * positions, positions, slots, [0, length], [length], [0, len(pages)], pages
    tokens, places, stored, starts, lengths, tables, listed = (
        upload(np.array(column, np.int32)) for column in columns
    )
    return Batch(tokens, places, stored, starts, lengths, tables, listed, None, 0, length, length)
