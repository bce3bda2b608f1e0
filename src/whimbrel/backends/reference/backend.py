"""The reference back end. Activations are float32; only caches and weights are rounded."""

import numpy as np
from numpy.typing import DTypeLike

from whimbrel.backends.reference.activation import ReferenceActivation
from whimbrel.backends.reference.attention import ReferenceAttention
from whimbrel.backends.reference.hyper_connection import ReferenceHyperConnection
from whimbrel.backends.reference.indexer import ReferenceIndexer
from whimbrel.backends.reference.linear import ReferenceLinear
from whimbrel.backends.reference.lora import ReferenceLora
from whimbrel.backends.reference.mla import ReferenceMla
from whimbrel.backends.reference.moe import ReferenceMoe
from whimbrel.backends.reference.norm import ReferenceNorm
from whimbrel.backends.reference.recurrent import ReferenceRecurrent
from whimbrel.backends.reference.sampling import ReferenceSampling
from whimbrel.backends.reference.tensor import ReferenceTensor
from whimbrel.core.settings import Quantization
from whimbrel.ops.host import HostBackend
from whimbrel.ops.host_speculation import HostSpeculation
from whimbrel.ops.tensor import Array, on_host
from whimbrel.ops.weights import Dense, Packed, Weight


class ReferenceBackend(HostBackend):
    """Every op family in NumPy. A custom `linear` sees all weights and GEMMs, of experts too."""

    name = "reference"
    description = hardware = "NumPy reference"

    def __init__(
        self,
        dtype: DTypeLike = np.float32,
        page_size: int = HostBackend.page_size,
        linear: ReferenceLinear | None = None,
    ) -> None:
        self.dtype, self.page_size = np.dtype(dtype), page_size
        linear = linear or ReferenceLinear(self.dtype)
        super().__init__(
            tensor=ReferenceTensor(),
            norm=ReferenceNorm(),
            activation=ReferenceActivation(),
            linear=linear,
            lora=ReferenceLora(),
            attention=ReferenceAttention(page_size),
            mla=ReferenceMla(linear, page_size),
            indexer=ReferenceIndexer(page_size),
            recurrent=ReferenceRecurrent(),
            hyper_connection=ReferenceHyperConnection(),
            moe=ReferenceMoe(linear),
            sampling=ReferenceSampling(),
            speculation=HostSpeculation(self.host_callback),
        )

    def overwrite(
        self, packed: Packed, index: int, row: int, weight: Weight, scheme: Quantization | None
    ) -> bool:
        weight = Dense(on_host(weight.values)) if isinstance(weight, Dense) else weight
        new = self.linear.pack([weight], quantization=scheme).values
        _stack(packed)[index].values[row : row + len(new)] = new
        return False

    def overwrite_bias(self, packed: Packed, index: int, row: int, bias: Array) -> None:
        _stack(packed)[index].bias[row : row + len(bias)] = bias

    def _arrays_of(self, held: Packed) -> list[Array]:
        return [held] if isinstance(held, np.ndarray) else [each.values for each in _stack(held)]


def _stack(packed: Packed) -> list[Packed]:
    return packed if isinstance(packed, list) else [packed]
