"""Dispatch and combine on the CPU, and what they are lowered to."""

import pytest
from support.mesh import line

from ops.expert_parallel import cases


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_case(case):
    case(line())
