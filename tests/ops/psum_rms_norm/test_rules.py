"""`psum_rms_norm` under `vmap`, and its machine code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, Mesh
from support.arrays import assert_close, whole_numbers
from support.kernels import disassemble, lowered, spills
from support.mesh import line

from jax_ext._kernel import lowering
from jax_ext._testing.cases.psum_rms_norm import norm, plain_norm


def test_vmap_over_a_mesh_axis_of_the_weight_alone():
    def run(function):
        def body(x, weights):
            each = jax.vmap(lambda w: function(x, x, w), spmd_axis_name="y")
            return lax.psum(sum(jnp.sin(y).sum() for y in each(weights)), ("x", "y"))

        mesh = Mesh(line().devices.reshape(2, 2), ("x", "y"))
        loss = jax.shard_map(body, mesh=mesh, in_specs=(P("x"), P("y")), out_specs=P())
        x = whole_numbers(0, (4, 8), np.float32)
        return jax.block_until_ready(jax.jit(jax.grad(loss, (0, 1)))(x, x))

    assert_close(run(norm), run(plain_norm), 1e-4)


@pytest.mark.parametrize(("ranks", "rows"), [(2, 128), (3, 1), (8, 32), (8, 128)])
def test_norm_keeps_to_registers(plans, ranks, rows):
    lowered(norm, AbstractMesh((ranks,), ("x",)), (rows, 8192), (rows, 8192), (8192,))
    (plan,) = plans
    assert not spills(disassemble(lowering.build(plan).cubin))
