"""The chart of `whimbrel bench --sweep`."""

import random
import re

import pytest

from whimbrel.bench.chart import NARROWEST, Mark, scatter

DRAWN = """\
up
120 |                        o 64
    |
    |
    |
 80 |
    |
    |            o 8
    |
 40 |
    |
    |
    |      oo 1,2
  0 |
    +----------------------------
     0          12          24
                           across"""


def test_marks_stand_at_their_values_and_close_ones_share_a_label():
    marks = [Mark(6, 10, "1"), Mark(7, 12, "2"), Mark(12, 60, "8"), Mark(24, 120, "64")]
    assert scatter(marks, "across", "up", width=33) == DRAWN


def test_labels_with_no_room_after_their_marks_go_before_them():
    chart = scatter([Mark(23, 9, "32"), Mark(24, 9, "64")], "x", "y", width=NARROWEST)
    assert chart.splitlines()[1] == "9 |" + "32,64 oo".rjust(26)


@pytest.mark.parametrize("width", [NARROWEST, 45, 72])
def test_every_label_is_shown_once_within_the_width(width):
    rng, labels = random.Random(0), [f"n{2**power}" for power in range(9)]
    for _ in range(200):
        scale, spread = 10 ** rng.uniform(-2, 5), rng.choice([1, 1.2, 50])
        values = [scale * rng.uniform(1, spread) for _ in range(2 * len(labels))]
        chart = scatter(list(map(Mark, values[::2], values[1::2], labels)), "x", "y", width)
        assert sorted(re.findall(r"n\d+", chart)) == sorted(labels)
        assert chart.isascii() and max(map(len, chart.splitlines())) <= width
