"""Each family that reads images, against transformers."""

import pytest

from tests.support.vision import VISION_FAMILIES, check_family


@pytest.mark.parametrize("device", ["cpu", "reference", "torch:cpu"])
@pytest.mark.parametrize("kind", VISION_FAMILIES)
def test_family(vision, kind, device):
    check_family(vision(kind), device=device)
