"""The loop that every measurement shares."""

import pytest

from jax_ext._testing import timer


def test_contenders_take_turns_and_keep_their_own_times():
    def clock(turns):
        assert turns == [1, 10, 10, 1, 1, 10]
        return [[cost * (at + 1)] for at, cost in enumerate(turns)]

    assert timer.medians({"a": 1, "b": 10}, clock, 3) == {"a": 4, "b": 30}
    with pytest.raises(AssertionError, match="no work of a"):
        timer.medians({"a": 1}, lambda turns: [[]], 1)
