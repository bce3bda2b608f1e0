"""Chooses the depth of speculation, from measured acceptance rates and step times."""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence

from whimbrel.ops.speculation import TreeShape

_DECAY = 0.97  # of a cycle's weight in the acceptance rates, at each later cycle
_PRIOR, _PRIOR_WEIGHT = 0.65, 2.0  # the acceptance that is assumed, and as how many trials
_MARGIN = 1.03  # the gain that is worth leaving plain decoding for
_TRIAL_SHARE = 0.015  # of the time, which may go on trying whether drafts have become better
_LARGEST_DEBT = 60  # plain steps; a stall that costs more puts off the next trial no further
_REFRESH = 64  # cycles, after which a plain step is timed again
_STALE = 512  # steps, after which a depth that has not run since is worth timing again
_DRAFT_COST = 0.1  # of a step of the model: what a level is assumed to cost until it is timed
_BLOCK_COST = 0.2  # the same for a whole block
# A cycle costs at least this much more than a plain step. If it seems not to, the machine was
# busier when the plain steps were timed.
_LEAST_COST = 0.08


class Policy:
    """Estimates the tokens a second that each depth would give, and takes the best."""

    def __init__(self, shapes: Sequence[TreeShape], free_rows: int, one_pass: bool = False) -> None:
        """`shapes` has one tree for each depth from 1. With `one_pass`, a pass drafts any depth."""
        depths = range(1, len(shapes) + 1)
        self._draft_costs = [0, *(_BLOCK_COST if one_pass else _DRAFT_COST * n for n in depths)]
        self._nodes, self._free_rows = [1, *(shape.nodes for shape in shapes)], free_rows
        self._trials, self._hits = [0.0] * len(shapes), [0.0] * len(shapes)
        self._times: dict[int, dict[int, deque[float]]] = defaultdict(dict)  # by size and depth
        self._credit = 0.0  # seconds that may be lost
        self._timed_at: dict[tuple[int, int], int] = {}  # the step, by size and depth
        self._steps = self._streak = 0

    def depth(self, requests: int, deepest: int | None = None) -> int:
        """The depth for the next step of so many requests; 0 for a plain step."""
        costs = self._costs(requests)[: None if deepest is None else deepest + 1]
        if not costs or self._streak >= _REFRESH:
            return 0
        gains = [tokens / cost for tokens, cost in zip(self._yields(), costs, strict=False)]
        if max(gains) > _MARGIN:
            return gains.index(max(gains))
        could_pay = any((1 + depth) / cost > _MARGIN for depth, cost in enumerate(costs))
        return int(could_pay and self._credit > 0)

    def note(self, depth: int, lens: Sequence[int], seconds: float, setup: float = 0.0) -> None:
        """Record a step that gave its requests `lens` tokens, after a one-off `setup` time."""
        size = _size_class(len(lens))
        times = self._times[size]
        if depth in times:
            times[depth].append(seconds)
        else:
            times[depth], seconds = deque(maxlen=5), 0.0  # the first is recorded, and so slow
        self._timed_at[size, depth] = self._steps = self._steps + 1
        self._streak = self._streak + 1 if depth else 0
        plain = statistics.median(times.get(0) or [seconds])
        spent = max(seconds + setup, plain * (1 + _LEAST_COST))
        saved = plain * statistics.fmean(lens) - spent if depth else 0
        self._credit = min(self._credit + _TRIAL_SHARE * plain + saved, plain)
        if plain:
            self._credit = max(self._credit, -_LARGEST_DEBT * plain)
        for level in range(len(self._trials) if depth else 0):
            tried = [length > level + 1 for length in lens if length > level and level < depth]
            self._trials[level] = self._trials[level] * _DECAY + len(tried)
            self._hits[level] = self._hits[level] * _DECAY + sum(tried)
        if self._credit > 0:
            self._forget_stale(size)

    def _forget_stale(self, size: int) -> None:
        """Drop old timings, or a depth timed on a busy machine would never be chosen again."""
        for depth, times in self._times[size].items():
            if depth and self._steps - self._timed_at[size, depth] > _STALE:
                times.clear()

    def _yields(self) -> list[float]:
        """The tokens to expect at each depth. A seldom tried level is like the one above."""
        yields, reached, rate = [1.0], 1.0, _PRIOR
        for hits, trials in zip(self._hits, self._trials, strict=True):
            rate = (hits + _PRIOR_WEIGHT * rate) / (trials + _PRIOR_WEIGHT)
            reached *= rate
            yields.append(yields[-1] + reached)
        return yields

    def _costs(self, requests: int) -> list[float]:
        """The cost of each depth, in plain steps. Empty until a plain step has been timed."""
        times = self._times[_size_class(requests)]
        timed = {depth: statistics.median(each) for depth, each in times.items() if each}
        if 0 not in timed:
            return []
        work = [self._free_rows + requests * nodes for nodes in self._nodes]
        drafted = [rows / work[0] - 1 + self._draft_costs[n] for n, rows in enumerate(work)]
        costs, correction = [1.0], 1.0
        for depth in range(1, len(work)):
            if depth in timed:
                correction = (timed[depth] / timed[0] - 1) / drafted[depth]
            costs.append(1 + max(drafted[depth] * correction, _LEAST_COST))
        return costs


def _size_class(requests: int) -> int:
    """Round a batch size down, since sizes that differ by under an eighth cost about the same."""
    spare = max(requests.bit_length() - 4, 0)
    return requests >> spare << spare
