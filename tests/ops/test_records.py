"""What holds for every operation, by its record in jax_ext/_testing/cases."""

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import Mesh
from support.mesh import line

import jax_ext
from jax_ext._testing import cases, overlap_checks
from jax_ext._testing.check import AXIS, Wrong, compare

NAMES = list(cases.for_team(2))


def test_every_operation_has_a_record():
    homes = {name: getattr(value, "__module__", "") for name, value in vars(jax_ext).items()}
    operations = {name for name, home in homes.items() if "._ops." in home} - {"collective_tuning"}
    in_overlap_checks = {name for check in overlap_checks.checks(2) for name in check.names}
    assert set(NAMES) == operations - in_overlap_checks | {"fp8", "moe", "moe.dispatch"}


@pytest.mark.parametrize("name", NAMES)
def test_first_check(mesh_platform, name):
    """It raises if a result differs from NumPy's. `selftest` runs the others too."""
    mesh = Mesh(jax.devices(mesh_platform), AXIS)
    first, *_ = cases.for_team(mesh.size)[name].checks(mesh.size)
    first.prepare(mesh)()


@pytest.mark.parametrize("name", ["linear_cross_entropy", "moe"])
def test_gradients_whose_terms_cancel(mesh_platform, name):
    mesh = Mesh(jax.devices(mesh_platform), AXIS)
    cases.for_team(mesh.size)[name].variants["gradients"](mesh)()


def test_calls_back_to_back_keep_their_own_magnitudes():
    cases.for_team(1)["linear_cross_entropy"].variants["gradients"].back_to_back()(line(1))()


def test_an_error_is_measured_against_its_own_terms():
    want, magnitudes = np.float32([[[0, 1, 0, 0]], [[30, 1, 1, 0]]])
    compare(jax.numpy.float32([0.3, 1, 0, 0]), want, 0.01, magnitudes)
    with pytest.raises(Wrong, match=r"1 of 4 values wrong: at \(2,\)"):
        compare(jax.numpy.float32([0.3, 1, 0.3, 0]), want, 0.01, magnitudes)


@pytest.mark.parametrize("name", NAMES)
def test_the_baseline_has_results_of_the_same_types(name):
    case = cases.for_team(4)[name]

    def types(function, size):
        def run():
            return function(*case.timed_inputs(size, jax.random.key(0)))

        return jax.eval_shape(
            jax.shard_map(run, mesh=line(), in_specs=(), out_specs=P(), check_vma=False)
        )

    assert case.timed
    for size in case.timed.values():
        assert types(case.ours, size) == types(case.plain, size)


class Wrapped:
    def __init__(self, array):
        self.__jax_array__ = lambda: array


@pytest.mark.parametrize("name", NAMES)
def test_whatever_jnp_takes_is_an_operand(name):
    case = cases.for_team(4)[name]

    def program(wrap):
        def run():
            operands = case.timed_inputs(next(iter(case.timed.values())), jax.random.key(0))
            return case.ours(*jax.tree.map(wrap, operands))

        mapped = jax.shard_map(run, mesh=line(), in_specs=(), out_specs=P(), check_vma=False)
        return jax.jit(mapped).lower().as_text()

    assert program(Wrapped) == program(lambda x: x)
