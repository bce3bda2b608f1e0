"""Steps that launch every kernel which a request could need, so that none compiles later.

A kernel is chosen and specialised by ranges of sizes, each of which holds a power of two, the
size below one, or the largest size. So those sizes are run. All tokens go to the reserved page,
and nothing is kept.
"""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from whimbrel.core.cache import RESERVED_PAGE
from whimbrel.core.errors import SettingsError
from whimbrel.core.request import MediaSpan, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import Capacity
from whimbrel.core.step import Chunks, Encoding, GroupPlan, NewRequest, StepPlan
from whimbrel.ops.speculation import TreeShape
from whimbrel.runner.images import Vision
from whimbrel.runner.runner import Runner
from whimbrel.runner.speculation import Speculator

logger = logging.getLogger(__name__)

_LONG = 4200  # keys; a longer context takes no other kernel
_NO_MEMORY = (
    "the cache leaves too little memory for a step of %d tokens: lower max_total_tokens, "
    "max_model_len or max_num_batched_tokens"
)
_REQUEST = Request(-1, [0], SamplingParams(logprobs=1, prompt_logprobs=1))


def warm_up(runner: Runner, speculator: Speculator | None, *, is_alone: bool) -> None:
    """Run each kind of step. Every rank must call this, before its first request.

    A rank that `is_alone` passes over the steps for which it lacks the memory: it can serve others.
    """
    logger.info("kernels: preparing; the first start on a machine compiles them")
    started, ops, too_large = time.perf_counter(), runner.graphs.ops, list[int]()

    def launch(plan: StepPlan, tree: TreeShape | None = None) -> None:
        try:
            if plan.encodings and runner.images:
                runner.images.encode(plan.encodings)
            if tree and speculator:
                speculator.observe(plan)
                speculator.launch(plan, tree, {}, lambda *_: None)
            else:
                runner.launch(plan, {})
        except ops.memory_error:
            too_large.append(len(plan.chunks.tokens))
            if not is_alone:  # the others may be inside a collective that this rank has left
                raise SettingsError(_NO_MEMORY % too_large[0]) from None

    _launch_all(runner, launch)
    for plan, tree in _cycles(speculator, runner.graphs.capacity) if speculator else ():
        launch(plan, tree)
    ops.read(ops.zeros((1,), np.int32))()
    if too_large:
        logger.warning(_NO_MEMORY, min(too_large))
    logger.info("kernels: ready in %.2f s", time.perf_counter() - started)


def _launch_all(runner: Runner, launch: Callable[[StepPlan], None]) -> None:
    capacity, graphs = runner.graphs.capacity, runner.graphs
    plans = list(_text_plans(capacity))
    if size := runner.model.encoder_input_bytes:
        plans[0].groups["encoder"] = GroupPlan([], [], [(0, bytes(size))])
    if "state" in runner.page_tables:
        runner.state_pages.copy([(RESERVED_PAGE, RESERVED_PAGE)])
    for plan in plans:
        launch(plan)
    with runner.adapters.at_every_site() as has_sites:
        for plan in plans if has_sites else ():
            launch(plan)
    if graphs.dp_sync:  # an MLP gets fewer rows when other replicas are idle
        for plan in plans:
            if graphs.dp_sync.replica == 0:
                launch(plan)
            else:
                graphs.run_idle()
    if runner.images:
        for plan in _image_plans(runner.images.vision, capacity):
            launch(plan)


def ladder(most: int) -> list[int]:
    """The powers of two below `most`, and `most`."""
    return [*(1 << bit for bit in range((most - 1).bit_length())), most]


def _text_plans(capacity: Capacity) -> Iterator[StepPlan]:
    most = capacity.max_num_seqs
    for requests in ladder(most):
        yield _plan(capacity, [1] * requests)
    yield _plan(capacity, [1, 1, 1, 2])  # which is padded, so that its rows start unaligned
    yield _plan(capacity, [2] * most, scored=True)
    for tokens in ladder(capacity.largest_step)[1:]:
        for length, scored in (tokens, False), (tokens - 1, True):
            count, rest = divmod(length, capacity.context)
            yield _plan(capacity, [rest] * (rest > 0) + [capacity.context] * count, scored=scored)
    # Unless a step is recorded, its keys are split by the most that a request has.
    for pages in ladder(capacity.pages_for(min(_LONG, capacity.context))):
        keys = pages * capacity.page_size
        for lengths in [1], [2], [1, keys if capacity.whole_prompts else 2]:
            yield _plan(capacity, lengths, keys, scored=True)


def _plan(
    capacity: Capacity, lengths: list[int], keys: int = _LONG, *, scored: bool = False
) -> StepPlan:
    """As many of these chunks as fit, each ending with so many `keys` if it can.

    A step that is `scored` keeps all of its rows to the end, and is never recorded.
    """
    lengths = [min(length, capacity.context) for length in lengths[: capacity.max_num_seqs]]
    lengths = lengths[: max(bisect_right(list(accumulate(lengths)), capacity.largest_step), 1)]
    lengths[0], count = min(lengths[0], capacity.largest_step), len(lengths)
    keys = 0 if capacity.whole_prompts else min(keys, capacity.context)
    starts = [max(keys - length, 0) for length in lengths]
    chunks = Chunks(list(range(count)), starts, lengths, [not scored] * count, [0] * sum(lengths))
    if scored:
        chunks.targets = {index: [0] * length for index, length in enumerate(lengths)}
    return StepPlan(chunks, [_REQUEST] * count, new_requests=[NewRequest(_REQUEST, 0, [0])])


def _cycles(speculator: Speculator, capacity: Capacity) -> Iterator[tuple[StepPlan, TreeShape]]:
    """Each tree, each size of batch, and each length of text that a draft may catch up on."""
    if not (trees := speculator.shapes_for(1)):
        return
    texts = {length - less for length in ladder(capacity.step_tokens + 2) for less in (0, 1)}
    sizes = [(1, start, trees[0]) for start in sorted(texts | {_LONG})]
    sizes += [(1, capacity.page_size + 1, tree) for tree in trees]
    for requests in ladder(capacity.max_num_seqs):
        fitting = speculator.shapes_for(requests)
        sizes += [
            (requests, capacity.page_size + 1, tree) for tree in fitting[:1] + fitting[1:][-1:]
        ]
    for requests, start, tree in sizes:
        if (start := min(start, capacity.context - tree.tail - 1)) < 1:
            continue
        plan = _plan(capacity, [1] * requests, start + 1)
        plan.new_requests = [NewRequest(_REQUEST, i, [0] * (start + 1)) for i in range(requests)]
        plan.tail = tree.tail
        yield plan, tree
        for group in capacity.groups:  # so that the draft takes the reserved page to be empty
            speculator.note_filled(group.kind, [RESERVED_PAGE])


def _image_plans(vision: Vision, capacity: Capacity) -> Iterator[StepPlan]:
    """A step for each size of tile, up to the first that the tower takes in several pieces."""
    from PIL import Image  # here, since it takes a while to import

    config, sizes = vision.tower.config, set[tuple[int, int]]()
    for cells in ladder(min(config.most_tokens, 2 * vision.piece_rows // config.merge**2 + 1)):
        rows = 1 << cells.bit_length() // 2
        blank = Image.new(
            "RGB", (-(-cells // rows) * config.cell_pixels, rows * config.cell_pixels)
        )
        sizes |= {tile.size for tile in config.tiles(blank, str).images}
    for width, height in sorted(sizes):
        tokens, columns = width * height // config.cell_pixels**2, width // config.cell_pixels
        span = MediaSpan(0, tokens, b"", columns, bytes(3 * width * height))
        plan = _plan(capacity, [min(tokens, capacity.step_tokens)], keys=0)
        plan.requests = [replace(_REQUEST, media=(span,))]
        plan.encodings = [Encoding(_REQUEST.id, span, b"", 1.0, frozenset())]
        plan.image_keys = {(_REQUEST.id, span.digest): b""}
        yield plan
