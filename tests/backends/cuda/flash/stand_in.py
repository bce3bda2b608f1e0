"""A stand-in for `flashinfer` on the CPU, written from the source of its versions 0.6.3 and 0.7.8.

The wrappers have the real signatures, less the arguments that Whimbrel has no use for. They assert
the limits of both versions on an H100, and compute in float32. As in the real ones, `plan` fills
buffers and chooses a launch, and `run` is a kernel: a graph keeps its addresses and that launch.
"""

import math
from types import SimpleNamespace

import torch

from tests.backends.cuda.flash.graph import KernelGraph

HALVES = torch.float16, torch.bfloat16
PROCESSORS = 132

_schedules = {}  # what the last plan left in each integer workspace, by its address


def _blocks(count, size):
    return -(-count // size)


def _is_aligned(x):
    return x.stride(-1) == 1 and not any(n * x.itemsize % 16 for n in x.stride()[:-1])


def _read(*tables):
    """A plan waits for the device, which a capture does not allow."""
    assert not KernelGraph.is_capturing
    assert all(table.dtype == torch.int32 and table.ndim == 1 for table in tables)
    assert tables[0][0] == tables[1][0] == 0 and tables[1][-1] <= len(tables[2])
    assert len(tables[0]) == len(tables[1]) == len(tables[3]) + 1 > 1
    return tables[0].diff(), tables[1].diff()


def _fill(buffers, tables):
    """Copy a plan's tables into the buffers of a graph. Only the list of pages may be shorter."""
    for index, (buffer, table) in enumerate(zip(buffers, tables, strict=True)):
        assert buffer.dtype == torch.int32
        assert len(table) <= len(buffer) if index == 2 else len(table) == len(buffer)
        buffer[: len(table)] = table


def _scheduled(workspace, launch):
    """The query offsets, page offsets and key lengths that a kernel finds in its workspace."""
    planned, *tables = _schedules[workspace.data_ptr()]
    assert planned == launch, "the graph was captured for another launch"
    return [table.tolist() for table in tables]


def _attend(q, k, v, seen, scale, cap=None):
    """`[queries, heads, dim]` and its base-2 log-sums. Hidden values are multiplied by 0."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q.float(), k) * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    scores = scores.masked_fill(~seen[:, None], -math.inf)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1) / math.log(2)


def _back(queries, keys):
    """How far each key lies before each query's own."""
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


def paged_launch(backend, queries, lengths, heads, kv_heads, dim, graph_rows, splits):
    """The sizes that a run is launched with, and the bytes that it needs in both workspaces."""
    requests, group = len(queries), heads // kv_heads
    if backend == "fa3":
        tile = 192 if dim == 64 else 128
        tiles = _blocks(queries, tile).sum()
        tiles = _blocks(graph_rows, tile) + requests - 1 if graph_rows else int(tiles)
        return (backend, tiles), 0, 28 * tiles * heads + 4 * PROCESSORS + 128
    rows = graph_rows or int(queries.sum())
    packed = (rows - requests + 1) * group if graph_rows else rows * group // requests
    tile = 128 if packed > 64 and dim < 256 else 64 if packed > 16 else 16
    tiles, most = int(_blocks(queries * group, tile).sum()), 2 * PROCESSORS // kv_heads
    if graph_rows:
        assert splits, "only split keys have the mask that stops a graph's spare blocks"
        tiles = max(most, _blocks(rows * group, tile) + requests - 1)
    elif splits := splits and tiles < most and lengths.max() > 128:
        tiles = most  # at worst
    floats = 4 * heads * tiles * tile * (dim + 1) * bool(splits)
    return (backend, tile, tiles, rows), floats, 13 * tiles + 4 * (requests + rows) + 128


def paged_kernel(schedule, launch, q, k, v, tables, masks, out, lse, causal, window, cap, scale):
    """`k` and `v` are `[pages, kv_heads, page_size, dim]`, and `masks` are bits and offsets."""
    rows, starts, lengths = _scheduled(schedule, launch)
    assert (rows, starts) == (tables[0].tolist(), tables[1].tolist()) and rows[-1] == len(q)
    for request, length in enumerate(lengths):
        own, pages = slice(*rows[request : request + 2]), slice(*starts[request : request + 2])
        entries = (x.view(torch.uint8)[tables[2][pages]].view(x.dtype) for x in (k, v))
        keys, values = (x.transpose(1, 2).flatten(0, 1)[:length] for x in entries)
        back = _back(len(q[own]), length)
        seen = back >= 0 if causal else torch.ones_like(back, dtype=torch.bool)
        if masks:
            bits = torch.arange(back.numel()).view(back.shape)
            seen = masks[0][masks[1][request] + bits // 8] >> bits % 8 & 1 > 0
        if window >= 0:
            seen &= back <= window
        out[own], lse[own] = _attend(q[own], keys, values, seen, scale, cap)


def packbits(mask, offsets):
    """Pack each segment of `mask` to whole bytes, the first value in the lowest bit."""
    assert mask.dtype == torch.bool and len(mask) == offsets[-1]
    parts = mask.split(offsets.diff().tolist())
    parts = [torch.cat([part, part.new_zeros(-len(part) % 8)]).view(-1, 8) for part in parts]
    packed = (torch.cat(parts) << torch.arange(8)).sum(1).to(torch.uint8)
    return packed, torch.tensor([0, *map(len, parts)]).cumsum(0).int()


class BatchPrefillWithPagedKVCacheWrapper:
    def __init__(
        self,
        float_workspace_buffer,
        kv_layout="NHD",
        use_cuda_graph=False,
        qo_indptr_buf=None,
        paged_kv_indptr_buf=None,
        paged_kv_indices_buf=None,
        paged_kv_last_page_len_buf=None,
        custom_mask_buf=None,
        mask_indptr_buf=None,
        backend="auto",
    ):
        assert not KernelGraph.is_capturing and kv_layout == "HND" and backend in ("fa2", "fa3")
        self._backend, self._in_graph, self._rows, self._launch = backend, use_cuda_graph, 0, None
        pages = paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf
        self._tables = qo_indptr_buf, *pages
        self._masks = () if custom_mask_buf is None else (custom_mask_buf, mask_indptr_buf)
        self.reset_workspace_buffer(float_workspace_buffer, torch.empty(2**23, dtype=torch.uint8))

    def reset_workspace_buffer(self, float_workspace_buffer, int_workspace_buffer):
        self._workspace, self._schedule = float_workspace_buffer, int_workspace_buffer

    def plan(
        self,
        qo_indptr,
        paged_kv_indptr,
        paged_kv_indices,
        paged_kv_last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        page_size,
        *,
        custom_mask=None,
        causal=False,
        sm_scale=None,
        window_left=-1,
        logits_soft_cap=None,
        q_data_type="float16",
        kv_data_type=None,
        disable_split_kv=False,
    ):
        tables = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        queries, pages = _read(*tables)
        lengths = (pages - 1).clamp(min=0) * page_size + tables[3]
        assert (_blocks(lengths, page_size) == pages).all() and head_dim_qk in (64, 128, 256)
        assert q_data_type in HALVES and kv_data_type in (q_data_type, torch.float8_e4m3fn)
        assert self._backend == "fa2" or (custom_mask is None and kv_data_type == q_data_type)
        masks = ()
        if custom_mask is not None:
            masks = packbits(custom_mask, torch.tensor([0, *(queries * lengths).cumsum(0)]))
        if self._in_graph:
            self._rows = self._rows or int(qo_indptr[-1])
            assert qo_indptr[-1] <= self._rows
            _fill(self._tables, tables)
            for buffer, part in zip(self._masks, masks, strict=True):
                buffer[: len(part)] = part
        else:
            self._tables, self._masks = tables, masks
        self._sizes = num_qo_heads, num_kv_heads, head_dim_qk
        self._launch, floats, integers = paged_launch(
            self._backend, queries, lengths, *self._sizes, self._rows, not disable_split_kv
        )
        assert floats <= self._workspace.nbytes and integers <= self._schedule.nbytes
        _schedules[self._schedule.data_ptr()] = self._launch, *tables[:2], lengths
        self._rules = causal, window_left, logits_soft_cap
        self._types, self._page, self._scale = (q_data_type, kv_data_type), page_size, sm_scale

    def run(self, q, paged_kv_cache, *, k_scale=None, v_scale=None, out=None, return_lse=False):
        assert self._launch, "plan comes before run"
        (heads, kv_heads, dim), cache = self._sizes, paged_kv_cache
        assert (q.dtype, cache.dtype) == self._types and _is_aligned(q) and q.data_ptr() % 16 == 0
        assert q.shape[1:] == (heads, dim) and cache.shape[1:] == (2, kv_heads, self._page, dim)
        assert (out.shape, out.dtype) == (q.shape, q.dtype) and out.is_contiguous()
        lse = torch.empty(q.shape[:2])
        KernelGraph.launch(
            paged_kernel, self._schedule, self._launch, q, *cache.unbind(1), self._tables,
            self._masks, out, lse, *self._rules, self._scale * (k_scale or 1),
        )  # fmt: skip
        if v_scale not in (None, 1):
            out *= v_scale
        return (out, lse) if return_lse else out


def latent_launch(queries, heads, causal):
    """The blocks in a cluster."""
    cluster = 2 if queries.sum() * heads // len(queries) > 64 else 1
    assert _blocks(queries * heads, 64 * cluster).sum() + PROCESSORS <= 16384
    assert not causal or 64 * cluster % heads == 0, "a tile's border may hide a key"
    return cluster


def latent_kernel(schedule, launch, q_nope, q_pe, ckv, kpe, pages, out, lse, causal, scale):
    rows, starts, lengths = _scheduled(schedule, launch)
    assert rows[-1] == len(q_nope)
    for request, length in enumerate(lengths):
        own, listed = slice(*rows[request : request + 2]), slice(*starts[request : request + 2])
        values, angles = (x[pages[listed]].flatten(0, 1)[:length, None] for x in (ckv, kpe))
        q, keys = torch.cat([q_nope[own], q_pe[own]], 2), torch.cat([values, angles], 2)
        seen = (_back(len(q), length) >= 0) | (not causal)
        out[own], lse[own] = _attend(q, keys, values, seen, scale)


class BatchMLAPagedAttentionWrapper:
    def __init__(
        self,
        float_workspace_buffer,
        use_cuda_graph=False,
        qo_indptr=None,
        kv_indptr=None,
        kv_indices=None,
        kv_len_arr=None,
        backend="auto",
    ):
        assert not KernelGraph.is_capturing and backend in ("fa2", "fa3")
        assert float_workspace_buffer.nbytes >= 2 * PROCESSORS * 64 * (2 * 512 + 4)
        self._in_graph, self._launch = use_cuda_graph, None
        self._tables = qo_indptr, kv_indptr, kv_indices, kv_len_arr

    def plan(
        self,
        *,
        qo_indptr,
        kv_indptr,
        kv_indices,
        kv_len_arr,
        num_heads,
        head_dim_ckv,
        head_dim_kpe,
        page_size,
        causal,
        sm_scale,
        q_data_type,
        kv_data_type,
    ):
        tables = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        queries, pages = _read(*tables)
        assert (_blocks(kv_len_arr, page_size) == pages).all()
        assert (head_dim_ckv, head_dim_kpe) == (512, 64) and q_data_type == kv_data_type in HALVES
        if not (self._in_graph and self._launch):  # 0.7 keeps its workspace only for a graph
            self._schedule = torch.empty(2**23, dtype=torch.uint8)
        if self._in_graph:
            _fill(self._tables, tables)
        else:
            self._tables = tables
        self._launch = latent_launch(queries, num_heads, causal)
        _schedules[self._schedule.data_ptr()] = self._launch, *tables[:2], kv_len_arr
        self._sizes, self._rules = (num_heads, page_size, q_data_type), (causal, sm_scale)

    def run(self, *, q_nope, q_pe, ckv_cache, kpe_cache, out=None, lse=None, return_lse=False):
        assert self._launch, "plan comes before run"
        inputs, (heads, page, dtype) = (q_nope, q_pe, ckv_cache, kpe_cache), self._sizes
        assert [x.shape[1:] for x in inputs] == [(n, w) for n in (heads, page) for w in (512, 64)]
        assert all(x.dtype == dtype and _is_aligned(x) for x in (*inputs, out))
        assert (out.shape, lse.shape, lse.dtype) == (q_nope.shape, out.shape[:2], torch.float32)
        plan = self._schedule, self._launch
        KernelGraph.launch(latent_kernel, *plan, *inputs, self._tables[2], out, lse, *self._rules)
        return (out, lse) if return_lse else out


mla = SimpleNamespace(BatchMLAPagedAttentionWrapper=BatchMLAPagedAttentionWrapper)
