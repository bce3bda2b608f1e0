"""The ops of speculation in PyTorch, for all requests at once."""

import torch
from torch import Tensor

from whimbrel.backends.pytorch.context import TorchOps
from whimbrel.backends.pytorch.key_ranges import mask_bits
from whimbrel.backends.pytorch.ranking import top_indices
from whimbrel.core.step import PENDING
from whimbrel.ops.batch import Batch
from whimbrel.ops.speculation import Runs, SpeculationOps, Tree


class TorchSpeculation(TorchOps, SpeculationOps):
    def grow(
        self, tree: Tree, level: int, ids: Tensor, logprobs: Tensor, vocabulary: Tensor | None
    ) -> None:
        shape, k, requests = tree.shape, tree.shape.topk, len(tree.rows)
        new = slice(shape.first_draft_token(level), shape.first_draft_token(level + 1))
        sources = k if level else 1  # the frontier, or the root
        if len(ids) < requests * sources:
            ids, logprobs = (each.repeat_interleave(sources, dim=0) for each in (ids, logprobs))
        tokens = ids if vocabulary is None else vocabulary[ids]
        # No child may outrank its parent, whatever a broken draft computes.
        scores = logprobs.clamp(max=0).masked_fill(logprobs.isnan(), -torch.inf)
        scores = scores.reshape(requests, sources * k)
        if level:
            parents = tree.frontier.repeat_interleave(k, dim=1)
            scores = scores + tree.scores.gather(1, parents.long())
        else:
            parents = torch.full_like(tree.frontier, -1)
        tree.tokens[:, new] = tokens.reshape(requests, sources * k)
        tree.scores[:, new], tree.parents[:, new] = scores, parents
        if level + 1 == shape.steps:
            return
        best = top_indices(scores, k)
        source = best // k
        masks = tree.frontier_masks.gather(1, source) if level else torch.zeros_like(best)
        tree.frontier_masks.copy_(_child_masks(masks, sources - source + self.arange(k)))
        tree.frontier.copy_(new.start + best)
        tree.frontier_rows.copy_(self.arange(requests)[:, None] * sources + source)

    def place_frontier(self, tree: Tree, batch: Batch) -> None:
        batch.tokens.copy_(tree.tokens.gather(1, tree.frontier.long()).flatten())
        _lower_positions(batch, tree.frontier_masks)

    def place_nodes(self, tree: Tree, batch: Batch, req_indices: Tensor) -> None:
        count = tree.shape.nodes
        chosen = top_indices(tree.scores, count - 1).sort(dim=1).values.contiguous()
        # The root's −1 lies before every chosen draft token, and so becomes node 0.
        parents = torch.searchsorted(chosen, tree.parents.gather(1, chosen).long(), right=True)
        tree.node_parents[:, 1:] = parents
        batch.tokens.view(-1, count)[:, 1:] = tree.tokens.gather(1, chosen)
        distances = self.arange(count)[1:] - parents
        tree.masks.zero_()
        for _ in range(tree.shape.steps):  # each round settles one more level
            tree.masks[:, 1:] = _child_masks(tree.masks.gather(1, parents), distances)
        _lower_positions(batch, tree.masks)
        tree.rows.copy_(self.arange(len(tree.rows)) * count)
        tree.req_indices.copy_(req_indices)
        tree.positions.copy_(batch.positions[::count])

    def walk(
        self, tree: Tree, depth: int, batch: Batch, sampled: Tensor, padding: int, border: int = 0
    ) -> None:
        count, tree.accept_rows[:, depth] = tree.shape.nodes, tree.rows
        is_live = (tree.req_indices != padding) | (depth == 0)
        tree.accept_index[:, depth] = tree.rows.masked_fill(~is_live, -1)
        tree.accept_tokens[:, depth] = torch.where(is_live, sampled, tree.accept_tokens[:, depth])
        tree.accept_lens.masked_fill_(is_live, depth + 1)

        roots = self.arange(len(sampled)) * count
        is_child = tree.node_parents[:, 1:] == (tree.rows - roots)[:, None]
        matches = is_child & (batch.tokens.view(-1, count)[:, 1:] == sampled[:, None])
        moves, child = is_live & matches.any(dim=1), roots + 1 + matches.int().argmax(dim=1)
        if border:
            moves &= (batch.slots[tree.rows] + 1) % border != 0
        tree.rows.copy_(torch.where(moves, child, tree.rows))
        tree.positions.copy_(torch.where(moves, batch.positions[child], tree.positions))
        tree.req_indices.masked_fill_(~moves, padding)

    def keep_runs(self, tree: Tree, req_indices: Tensor, runs: Runs) -> None:
        runs.lens[req_indices] = tree.accept_lens
        runs.tokens[req_indices, : tree.shape.steps + 1] = tree.accept_tokens

    def shift_rows(self, batch: Batch, req_indices: Tensor, runs: Runs, page_size: int) -> None:
        shifts = (runs.lens[req_indices] - 1).clamp(min=0)
        count = len(batch.tokens) // max(len(shifts), 1)
        batch.positions.view(len(shifts), count).add_(shifts[:, None])
        places = batch.key_lengths.add_(shifts)[:, None] - count + self.arange(count)
        for group in batch.token_groups():
            found = group.pages[group.page_starts[:-1, None] + places // page_size]
            group.slots.copy_((found * page_size + places % page_size).flatten())

    def fill_latest(self, tokens: Tensor, req_indices: Tensor, runs: Runs, last_id: int) -> None:
        earlier = tokens.shape[1] - 1
        shifts = (runs.lens[req_indices] - 1).clamp(min=0)[:, None]
        both = torch.cat([tokens[:, :earlier], runs.tokens[req_indices].clamp(max=last_id)], dim=1)
        last = runs.last_tokens[req_indices].clamp(max=last_id)[:, None]
        latest = torch.cat([both.gather(1, shifts + self.arange(earlier).long()), last], dim=1)
        tokens.copy_(torch.where(tokens[:, earlier:] == PENDING, latest, tokens))

    def fill_bonus_tokens(self, tokens: Tensor, lens: Tensor, bonus: Tensor, stride: int) -> None:
        bonus[: len(lens)] = tokens[self.arange(len(lens)) * stride + lens - 1]

    def fill_accept_out_cache_loc(self, index: Tensor, slots: Tensor, out: Tensor) -> None:
        kept_first = index[(index == -1).int().argsort(stable=True)][: len(out)]
        front = out[: len(kept_first)]
        front.copy_(torch.where(kept_first != -1, slots[kept_first.clamp(min=0)], front))

    def compact(self, cache: Tensor, slots: Tensor, tree: Tree) -> None:
        targets = slots.view(-1, tree.shape.nodes)[:, : tree.shape.steps + 1]
        depths, lens = self.arange(targets.shape[1]), tree.accept_lens[:, None]
        accepted = depths < lens
        listed = (lens.cumsum(dim=0) - lens + depths) * accepted
        sources = torch.where(accepted, tree.accept_slots[listed], targets)  # the others stay
        rows, page_size = cache.movedim(-2, 1), cache.shape[-2]
        moved = rows[sources // page_size, sources % page_size]
        rows[targets // page_size, targets % page_size] = moved


def _child_masks(parent_masks: Tensor, distances: Tensor) -> Tensor:
    """The tree masks of nodes whose parents are `distances` slots before them."""
    between = (torch.ones_like(distances) << distances - 1) - 1
    return parent_masks.long() << distances | between


def _lower_positions(batch: Batch, masks: Tensor) -> None:
    batch.positions.sub_(mask_bits(masks.flatten()).sum(dim=1).int())
