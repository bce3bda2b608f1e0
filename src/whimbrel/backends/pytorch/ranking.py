"""A top-k whose ties go to the lower index, which `torch.topk` does not promise."""

from torch import Tensor


def top_indices(values: Tensor, count: int) -> Tensor:
    """The indices of the `count` largest values along the last axis, the largest first."""
    # Adding zero turns −0 into 0, which a radix sort would tell apart.
    return (values + 0.0).argsort(dim=-1, descending=True, stable=True)[..., :count]
