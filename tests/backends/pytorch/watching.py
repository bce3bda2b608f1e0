"""Watches the ops that PyTorch dispatches: to count them, to limit them, or to replay them."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class Launches(TorchDispatchMode):
    """Lists the ops that are no views, and counts the times that the host reads a tensor."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.ops, self.reads, tolist = [], 0, torch.Tensor.tolist

        def read(tensor):
            self.reads += 1
            return tolist(tensor)

        monkeypatch.setattr(torch.Tensor, "tolist", read)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_masked = op is aten.index.Tensor and any(
            each.dtype == torch.bool for each in tensors_in(args[1])
        )
        self.reads += is_masked or op in (aten.nonzero.default, aten._local_scalar_dense.default)
        if not op.is_view:
            self.ops.append(op)
        return op(*args, **kwargs or {})


class Portable(TorchDispatchMode):
    """Refuses the types and the uses of ops that an NPU, an XPU or Apple's GPUs lack."""

    MISSING = torch.float64, torch.float8_e4m3fn, torch.uint16, torch.uint32, torch.uint64

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        result = op(*args, **kwargs)
        assert not any(each.dtype in self.MISSING for each in tensors_in(args, result)), op
        assert not kwargs.get("pin_memory") and name != "_pin_memory"
        # The rest are from torch_npu's tables of PyTorch's ops, and from its source.
        if name in ("__rshift__", "__lshift__"):
            assert (result.shape, result.dtype) == (args[0].shape, args[0].dtype)
        assert name != "gelu" or kwargs.get("approximate") == "tanh"
        assert name not in ("index_select", "masked_fill") or args[0].dtype != torch.uint8
        return result


class Graph(TorchDispatchMode):
    """A stand-in for `torch.cuda.CUDAGraph` on the CPU.

    A capture runs nothing, and can neither read a value nor upload one. A replay repeats the ops
    on the same memory, with the Python numbers that they had.
    """

    is_capturing, replays = False, 0

    @classmethod
    def install(cls, monkeypatch):
        tolist = torch.Tensor.tolist

        def read(tensor):
            assert not cls.is_capturing
            return tolist(tensor)

        monkeypatch.setattr(torch.Tensor, "tolist", read)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", cls)
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: 0)
        monkeypatch.setattr("whimbrel.backends.pytorch.backend._HAS_GRAPHS", ("cpu",))
        cls.replays = 0

    def pool(self):
        return 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._calls, Graph.is_capturing = [], True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        Graph.is_capturing = False

    def replay(self):
        Graph.replays += 1
        for op, args, kwargs, outputs in self._calls:
            for output, result in zip(outputs, tensors_in(op(*args, **kwargs)), strict=False):
                output.copy_(result)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert op is not aten.lift_fresh.default
        if op.is_view or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            self._calls.append((op, args, kwargs, ()))
            return args[0]
        # Without values, an op whose shape depends on them fails.
        meta_args, meta_kwargs = tree_map(_without_values, (args, kwargs))
        result = tree_map_only(torch.Tensor, _allocated, op(*meta_args, **meta_kwargs))
        self._calls.append((op, args, kwargs, tensors_in(result)))
        return result


def _without_values(x):
    if isinstance(x, torch.Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return torch.device("meta") if isinstance(x, torch.device) else x


def _allocated(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
