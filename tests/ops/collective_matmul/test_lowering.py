"""What the collective matmuls and their gradients compile to."""

import jax
import pytest
from jax.sharding import AbstractMesh
from support.kernels import disassemble, kernels_in, lowered, spills
from support.mesh import line

from jax_ext._kernel import lowering
from jax_ext._testing.cases.collective_matmul import gather, scatter


@pytest.mark.parametrize("function", [gather, scatter])
def test_gradients_move_each_array_once(function):
    def body(x, w):
        y, backward = jax.vjp(function, x, w)
        return backward(y)

    want = ["all_gather_matmul", "matmul", "matmul_psum_scatter"]
    assert kernels_in(lowered(body, line(), (64, 64), (64, 64))) == want


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_products_keep_the_tensor_cores_busy(plans, ranks):
    mesh = AbstractMesh((ranks,), ("x",))
    lowered(lambda x, w: scatter(gather(x, w), w), mesh, (1024, 8192), (8192, 8192))
    assert len(plans) == 2
    for code in (disassemble(lowering.build(plan).cubin) for plan in plans):
        # ptxas waits after every wgmma if it cannot overlap them.
        assert 0 < 4 * code.count("WARPGROUP.DEPBAR") <= code.count("HGMMA") and not spills(code)
