"""psum's rules and lowering, in one process."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh
from psum_cases import CASES, sum_over_x
from support import assert_equal, lower_for_gpu

from jax_ext import _collective, _compat, _native, psum

X = np.arange(32, dtype=np.float32).reshape(4, 8)


def line():
    return Mesh(jax.devices("cpu"), "x")


def over_x(body, out_specs=None, **options):
    return jax.shard_map(body, mesh=line(), in_specs=P("x"), out_specs=out_specs or P(), **options)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_on_cpu_devices(case):
    case(line())


def test_eager_shard_map():
    assert_equal(over_x(sum_over_x)(X), X.sum(0, keepdims=True))


def test_constants_and_invariant_operands():
    def body(x):
        assert psum(1, "x") == lax.psum(1, "x") == 4
        assert not jax.typeof(psum(x, "x")).mat.varying
        return psum(psum(x, "x"), "x")

    assert_equal(jax.jit(over_x(body))(X), 4 * X.sum(0, keepdims=True))


def test_vmap_axis_without_a_mesh():
    assert_equal(jax.vmap(sum_over_x, axis_name="x", out_axes=None)(X), X.sum(0))


def test_vmap_axis_that_hides_a_mesh_axis():
    summed = jax.vmap(sum_over_x, axis_name="x")
    with pytest.raises(ValueError, match="names a mesh axis and a vmap"):
        jax.eval_shape(over_x(summed, check_vma=False), X)


def test_vmap_axis_beside_a_mesh_axis():
    summed = jax.vmap(lambda x: psum(x, ("v", "x")), 1, None, axis_name="v")
    assert_equal(jax.jit(over_x(summed, check_vma=False))(X), X.sum()[None])


def test_linear_transpose():
    (got,) = jax.linear_transpose(over_x(sum_over_x), X)(X[:1])
    assert_equal(got, np.tile(X[:1], (4, 1)))


@pytest.mark.parametrize(
    ("axes", "groups", "error", "message"),
    [
        ("y", None, NameError, "unbound axis name: y"),
        (("x", "x"), None, ValueError, "name each axis once"),
        ("x", [[0, 1], [1, 2]], ValueError, "each index from 0 to 3"),
        ("x", [[0, 1]], ValueError, "each index from 0 to 3"),
        ("x", [[0, 1], [2, 3]], NotImplementedError, "check_vma=False"),
    ],
)
def test_bad_arguments(axes, groups, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(over_x(lambda x: psum(x, axes, axis_index_groups=groups)), X)


@pytest.mark.parametrize(
    ("axes", "groups"),
    [("a", "0, 2, 1, 3"), ("b", "0, 1, 2, 3"), (("b", "a"), "0, 2, 1, 3")],
)
def test_lowered_call_has_groups_and_collective_memory(axes, groups):
    mesh = Mesh(line().devices.reshape(2, 2), ("a", "b"))
    spec = P("a", "b")
    run = jax.shard_map(lambda x: psum(x, axes), mesh=mesh, in_specs=spec, out_specs=spec)
    text = lower_for_gpu(run, X)
    assert "all_reduce" not in re.sub(r'cubin = "[^"]*"', "", text)
    assert f"groups = dense<[{groups}]>" in text
    assert f"group_size = {2 * len(axes)} " in text
    for side in ("operands", "results"):
        assert f'{side}_memory_spaces = "{{0:{_compat.COLLECTIVE_MEMORY_SPACE}}}"' in text


def test_lowered_program_holds_no_path():
    assert "team.cuh" not in lower_for_gpu(over_x(sum_over_x), X)


def test_other_dtypes_fall_back(lenient):
    with pytest.warns(RuntimeWarning, match=r"psum uses jax\.lax.*not int8"):
        assert "stablehlo.all_reduce" in lower_for_gpu(over_x(sum_over_x), X.astype(jnp.int8))


@pytest.mark.parametrize(
    ("headers", "loaded", "message"),
    [(22809, 22809, r"needs NCCL 2\.32\.0, but 2\.28\.9"), (23207, 22809, r"2\.28\.9.*2\.32\.7")],
)
def test_old_nccl_is_named(monkeypatch, headers, loaded, message):
    monkeypatch.setattr(_collective, "nccl_header_version", lambda: headers)
    monkeypatch.setattr(_native, "loaded_nccl_version", lambda: loaded)
    with pytest.raises(RuntimeError, match=message):
        lower_for_gpu(over_x(lambda x: psum(x, "x")), X)
