"""A model that is split over several GGUF files."""

import shutil
from functools import partial

import pytest

from tests.support.engine import assert_engine_matches, open_engine
from tests.support.gguf_file import gguf_checkpoint, split_gguf
from tests.support.tiny import oracle_logprobs
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.errors import CheckpointError


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return gguf_checkpoint(tmp_path_factory.mktemp("whole"), "Q8_0")


@pytest.fixture
def parts(whole, tmp_path):
    return split_gguf(whole[0], tmp_path / "tiny.gguf", 3)


def test_any_part_names_the_model(whole, parts):
    engine = open_engine(parts[1], device="cpu", dtype="float32")
    assert_engine_matches(engine, partial(oracle_logprobs, whole[1]), lengths=(40,))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda parts: parts[2].unlink(), "is missing"),
        (lambda parts: parts[2].write_bytes(parts[2].read_bytes()[:-99]), "is truncated"),
        (lambda parts: parts[2].write_bytes(parts[2].read_bytes()[:40]), "is cut short"),
        (lambda parts: parts[2].write_text("version https://git-lfs"), "is only a Git LFS pointer"),
        (lambda parts: shutil.copy(parts[1], parts[2]), "is part 2 of 3"),
    ],
)
def test_a_bad_part_is_named(parts, damage, cause):
    damage(parts)
    with pytest.raises(CheckpointError, match=f"tiny-00003-of-00003.gguf {cause}"):
        open_checkpoint(str(parts[0]))
