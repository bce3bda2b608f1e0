"""The families that read images, against transformers."""

import pytest

from tests.support.gpu import needs_gpu
from tests.support.vision import SCORED, VISION_FAMILIES, asking, check_family, picture

pytestmark = pytest.mark.usefixtures("interpreter_as_gpu")


@needs_gpu
@pytest.mark.parametrize("kind", VISION_FAMILIES)
def test_family(vision, kind):
    check_family(vision(kind), tail=" Say so." * 22, device="cuda")  # a page ends in it


@needs_gpu
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4"])
def test_sixteen_bits(vision, kind, quantization):
    image, oracle = picture(75, 41), vision(kind)
    with oracle.open(device="cuda", dtype="bfloat16", quantization=quantization) as llm:
        (result,) = llm.chat(asking(image, "What is it?"), SCORED, use_tqdm=False)
    oracle.check(result, [image], tolerance=0.75)
