"""Plans the encoding of images within the token budget, and decides whose features are kept."""

from collections import OrderedDict
from dataclasses import dataclass

from whimbrel.core.cache import ImageCapacity
from whimbrel.core.request import MediaSpan
from whimbrel.core.step import Encoding, StepPlan
from whimbrel.scheduler.sequence import Sequence


@dataclass(slots=True)
class _Progress:
    """An image that is being encoded, with its cost in tokens of the budget."""

    sequence: Sequence
    span: MediaSpan
    key: bytes
    cost: int
    spent: int = 0


class ImageCache:
    """The images whose features the runner holds, least recently used first.

    One image is encoded at a time, when a prefill reaches it. Steps run in order, so features
    count as cached once their last piece is planned.
    """

    def __init__(self, capacity: ImageCapacity, *, prefix_cache: bool) -> None:
        self._capacity, self._prefix_cache = capacity, prefix_cache
        self._tokens: OrderedDict[bytes, int] = OrderedDict()
        self._current: _Progress | None = None
        # Running prefills keep the features that they have reached, until they pass that `end`.
        # Otherwise two that take turns could evict each other's for ever.
        self._holds: set[tuple[Sequence, int, bytes]] = set()

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        """The most tokens, up to `limit`, after which a prefill can resume."""
        span = self._uncuttable(sequence, limit)
        return span.start if span else limit

    def chunk_end(self, sequence: Sequence, plan: StepPlan, free_rows: int) -> int:
        """Spend the budget on the images that the next chunk reaches, and return where it ends.

        An image that cannot be cut may overdraw the budget, as far as the step has `free_rows`.
        """
        start = sequence.planned
        end = min(self._encode_ahead(sequence, plan), start + min(sequence.gap, plan.budget))
        if span := self._uncuttable(sequence, end):
            return span.end if span.end - start <= free_rows else span.start
        return end

    def abandon(self, plan: StepPlan) -> None:
        """Forget what a plan that failed was to encode."""
        for encoding in plan.encodings:
            self._tokens.pop(encoding.key, None)
            self._current = None

    def _uncuttable(self, sequence: Sequence, position: int) -> MediaSpan | None:
        spans = sequence.request.media if self._capacity.bidirectional else ()
        return next((span for span in spans if span.start < position < span.end), None)

    def _encode_ahead(self, sequence: Sequence, plan: StepPlan) -> int:
        """Encode what the budget allows, and return the first token that then lacks features."""
        self._holds = {
            (holder, end, key)
            for holder, end, key in self._holds
            if holder.status == "running" and holder.planned < end
        }
        start = sequence.planned
        for span in sequence.request.media:
            if span.end <= start:
                continue
            key = self._key(sequence, span)
            # One that can start on its text does that first, and so holds up no other in the queue.
            reach = 1 if sequence.status == "waiting" and key not in self._tokens else plan.budget
            if span.start >= start + reach or not self._encode(sequence, span, key, plan):
                return max(span.start, start)
            self._tokens.move_to_end(key)
            self._holds.add((sequence, span.end, key))
            plan.image_keys[sequence.request.id, span.digest] = key
        return len(sequence.tokens)

    def _key(self, sequence: Sequence, span: MediaSpan) -> bytes:
        owner = b"" if self._prefix_cache else b"%d" % sequence.request.id
        return sequence.hashes.root + span.digest + owner  # the root covers the salt

    def _encode(self, sequence: Sequence, span: MediaSpan, key: bytes, plan: StepPlan) -> bool:
        """Plan what the budget allows of an image, and return whether it is then complete."""
        while key not in self._tokens:
            current, kept = self._current, None
            if current is None or (current.sequence.status == "ended" and current.key != key):
                if plan.budget <= 0 or not self._make_room(span.end - span.start):
                    return False
                cost = self._capacity.cost(span.end - span.start)
                current, kept = _Progress(sequence, span, key, cost), frozenset(self._tokens)
            elif plan.budget <= 0:
                return False
            spent = min(current.cost - current.spent, plan.budget)
            current.spent += spent
            plan.budget -= spent
            if current.key == key:
                current.sequence, current.span = sequence, span
            owner, share = current.sequence.request.id, current.spent / current.cost
            plan.encodings.append(Encoding(owner, current.span, current.key, share, kept))
            self._current = current if share < 1 else None
            if share == 1:
                self._tokens[current.key] = current.span.end - current.span.start
                if current.sequence.status == "running":
                    self._holds.add((current.sequence, current.span.end, current.key))
        return True

    def _make_room(self, tokens: int) -> bool:
        """Evict features that nothing holds, until there is room for so many tokens."""
        excess = sum(self._tokens.values()) + tokens - self._capacity.tokens
        needed = {key for *_, key in self._holds}
        for key in [key for key in self._tokens if key not in needed]:
            if excess > 0:
                excess -= self._tokens.pop(key)
        return excess <= 0 or not self._tokens
