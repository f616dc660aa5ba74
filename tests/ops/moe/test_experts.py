"""`moe.experts` on one device."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_equal, small_operands
from support.kernels import kernels_in, lower_for_gpu

import jax_ext
from ops.moe.layers import (
    SIZE,
    Size,
    assert_near,
    expected,
    ours,
    run,
    seeded,
    stored,
    with_gradients,
)

LAYOUTS = list(itertools.product(["separate", "concatenated", "interleaved"], [False, True]))


def check(arrays, ids, dy, fusion="separate", transposed=False):
    options = {"transposed": transposed, "interleaved": fusion == "interleaved"}
    got = run(stored(arrays, fusion, transposed), ids, dy, **options)
    assert_near(got, stored(expected(arrays, ids, dy), fusion, transposed))
    return got


@pytest.mark.parametrize(("fusion", "transposed"), LAYOUTS)
def test_layouts(platform, fusion, transposed):
    check(*seeded(biases=True), fusion, transposed)


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(platform, seed):
    rng = np.random.default_rng(seed)
    size = Size(*np.exp(rng.uniform(0, np.log([1500, 500, 500, 12, 20]))).astype(int).tolist())
    dtype = jnp.float16 if seed % 3 == 2 else jnp.bfloat16
    check(*seeded(size, seed % 2, seed, dtype), *LAYOUTS[seed])


@pytest.mark.parametrize(("fusion", "transposed"), LAYOUTS)
def test_no_layout_is_copied(fusion, transposed):
    arrays, ids, dy = seeded(biases=True)
    options = {"transposed": transposed, "interleaved": fusion == "interleaved"}
    step = functools.partial(with_gradients, ours, **options)
    text = lower_for_gpu(step, stored(arrays, fusion, transposed), ids, dy)
    made = re.findall(r"stablehlo\.(\w+) .*tensor<5x(?:\d+x)*?\d{3}x(?:2x)?\d{3}x.*", text)
    assert set(made) <= {"custom_call", "reshape"} and made


def clamped(gate, up):
    gate, up = jnp.minimum(gate, 7), jnp.clip(up, -7, 7)
    return (up + 1) * gate / (1 + jnp.exp(-1.702 * gate))


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        ("clamped_swiglu", clamped),
        (jax.nn.gelu, lambda gate, up: jax.nn.gelu(gate) * up),
        (lambda gate, up: jnp.tanh(gate + up) + 1, lambda gate, up: jnp.tanh(gate + up) + 1),
    ],
    ids=["named", "of the gate", "of both"],
)
def test_activations(platform, given, meaning):
    arrays, ids, dy = seeded()
    # Pre-activations that need no rounding, and pass the limit of 7 without meeting it.
    x, gate, up = small_operands(*(arrays[name].shape for name in ("x", "w_gate", "w_up")))
    arrays |= {"x": x * x.dtype.type(0.75), "w_gate": gate, "w_up": up}
    want = expected(arrays, ids, dy, activation=meaning)
    assert_near(run(arrays, ids, dy, activation=given), want)


def test_without_gradients_and_with_leading_dimensions(platform):
    arrays, ids, dy = seeded()
    want = run(arrays, ids, dy)["y"]
    arrays |= {name: arrays[name].reshape(3, 50, -1) for name in ("x", "weights")}
    assert_equal(ours(arrays, ids.reshape(3, 50, -1)), want.reshape(3, 50, -1))


def test_ids_of_no_expert_add_nothing_and_get_no_gradient(platform):
    arrays, ids, dy = seeded(biases=True)
    ids[:7], ids[7], ids[ids == 2] = -1, [2**31 - 1, -(2**31), -5], 5
    want = check(arrays, ids, dy)
    is_padding = (ids < 0) | (ids >= SIZE.experts)
    assert not want["weights"][is_padding].any() and not want["y"][:8].any()
    assert not any(want[name][2].any() for name in arrays if "_" in name)
    arrays["weights"][is_padding] = arrays["x"][:8] = dy[:8] = np.nan
    for name in arrays.keys() - {"x", "weights"}:
        arrays[name][2] = np.nan
    assert_equal(run(arrays, ids, dy), want)


def test_nan_stays_in_its_token_and_its_experts(platform):
    arrays, ids, dy = seeded(biases=True)
    ids[20] = 1
    want = run(arrays, ids, dy)
    arrays["x"][20, 3] = dy[20, 5] = np.nan
    for name, got in run(arrays, ids, dy).items():
        at = 1 if "_" in name else 20
        assert np.isnan(got[at]).any(), name
        assert_equal(np.delete(got, at, 0), np.delete(want[name], at, 0))


def test_routing_changes_neither_the_program_nor_a_repeated_runs_bits(platform):
    arrays, ids, dy = seeded(SIZE._replace(tokens=1500))
    step = jax.jit(functools.partial(with_gradients, ours)).lower(arrays, ids, dy).compile()
    for routing in [ids, np.full_like(ids, 3), np.full_like(ids, -1)]:
        first = step(arrays, routing, dy)
        assert_near(first, expected(arrays, routing, dy))
        for _ in range(5):
            assert_equal(step(arrays, routing, dy), first)


def test_4096_experts(platform):
    check(*seeded(Size(tokens=700, hidden=16, width=8, experts=4096, k=4), biases=True))


@pytest.mark.parametrize("empty", ["tokens", "k", "experts", "hidden"])
def test_nothing_to_do(platform, empty):
    arrays, ids, dy = seeded(SIZE._replace(**{empty: 0}), biases=True)
    assert_equal(run(arrays, ids, dy), jax.tree.map(np.zeros_like, {"y": dy, **arrays}))


@pytest.mark.parametrize("offset", [-2, 3, 2**31 - 1])
def test_an_offset(platform, offset):
    arrays, ids, dy = seeded()
    got = jax.jit(functools.partial(with_gradients, ours))(arrays, ids, dy, expert_offset=offset)
    local = np.where(ids < 0, -1, np.int64(ids) - offset).clip(-1).astype(np.int32)
    assert_equal(got, run(arrays, local, dy))


@pytest.mark.parametrize("transform", ["scan", "remat", "vmap"])
def test_transformations(platform, transform):
    arrays, ids, dy = seeded()

    def halves(arrays, ids):
        def one(half):
            return ours(arrays | half[0], half[1])

        own = {name: arrays[name] for name in ("x", "weights")}, ids
        own = jax.tree.map(lambda x: x.reshape(2, 75, -1), own)
        if transform == "vmap":
            return jax.vmap(one)(own).reshape(dy.shape)
        return jax.lax.map(jax.checkpoint(one) if transform == "remat" else one, own).reshape(
            dy.shape
        )

    got = jax.jit(functools.partial(with_gradients, halves))(arrays, ids, dy)
    assert_near(got, expected(arrays, ids, dy))


def test_vmap_over_tokens_makes_each_weights_gradient_once():
    arrays, ids, dy = seeded()

    def each_token(arrays, ids):
        def one(x, ids):
            return ours(arrays | {"x": x, "weights": arrays["weights"][0]}, ids)

        return jax.vmap(one)(arrays["x"], ids)

    text = lower_for_gpu(functools.partial(with_gradients, each_token), arrays, ids, dy)
    assert "while" not in text and "150x5x" not in text


def test_vmap_over_weights():
    both = [seeded(seed=seed) for seed in range(2)]
    stacked, want = (
        jax.tree.map(lambda *x: np.stack(x), *pair) for pair in (both, [expected(*x) for x in both])
    )
    assert_near(with_gradients(jax.vmap(ours), *stacked), want)
    assert_near(jax.vmap(functools.partial(with_gradients, ours))(*stacked), want)


def test_the_strictest_settings(platform):
    arguments = seeded(biases=True)
    want = run(*arguments)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        assert_near(with_gradients(ours, *arguments), want, 1e-3)
        kept = [x for x in jax.tree.leaves(jax.vjp(ours, *arguments[:2])[1]) if x.shape[0] == 150]
    assert not any(np.asarray(x)[arguments[1] < 0].any() for x in kept if x.ndim == 3)


def test_the_backward_pass_keeps_the_arguments_and_two_arrays():
    arrays, ids, _ = seeded()
    kept = jax.tree.leaves(jax.vjp(ours, arrays, ids)[1])
    given = [x.shape for x in (ids, *arrays.values())]
    assert sorted(x.shape for x in kept) == sorted([*given, *[(150, 3, 200)] * 2])


@pytest.mark.parametrize(
    ("policy", "runs"),
    [
        (jax.checkpoint_policies.nothing_saveable, 2),
        (jax_ext.checkpoint_policies.dots_with_no_batch_dims_saveable, 1),
        (jax.checkpoint_policies.save_only_these_names("jax_ext.moe.experts.factors"), 1),
    ],
)
def test_a_policy_can_save_the_pre_activations(policy, runs):
    step = functools.partial(with_gradients, jax.checkpoint(ours, policy=policy))
    assert str(jax.make_jaxpr(step)(*seeded())).count("= jax_ext_moe_experts[") == runs + 1


def test_launches_and_flops():
    arrays, ids, dy = seeded()
    launches = ["experts_up", "ragged_dot", "sort_choices", "unsort"]
    assert kernels_in(lower_for_gpu(ours, arrays, ids)) == launches
    calls = jax_ext.explain(functools.partial(with_gradients, ours), arrays, ids, dy)
    assert [call.flops for call in calls] == [n * 150 * 3 * 136 * 200 for n in (6, 12)]


def test_without_a_kernel_the_work_follows_the_rows():
    def multiplications(experts):
        arguments = seeded(Size(tokens=512, hidden=8, width=8, experts=experts, k=2))
        text = jax.jit(functools.partial(with_gradients, ours)).lower(*arguments).as_text()
        # A product's loop runs over masks of the shape (tiles, rows, 1).
        return max(int(a) * int(b) for a, b in re.findall(r"<(\d+)x(\d+)x1xi1>", text))

    assert all(1024 <= multiplications(experts) <= 2048 for experts in (2, 64, 1024))


def test_float32_falls_back(platform, lenient, recwarn):
    arguments = seeded(biases=True, dtype=np.float32)
    with jax.default_matmul_precision("highest"):
        assert_near(run(*arguments), expected(*arguments), 1e-5)
    assert any("uses jax.lax" in str(x.message) for x in recwarn) == (platform == "gpu")


ARRAYS, IDS, _ = seeded()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": IDS[:9]}, r"x has shape \(150, 136\) and the choices have shape \(9, 3\)"),
        ({"ids": np.float32(IDS)}, "expert_ids is float32; pass integers"),
        ({"ids": 1}, "expert_ids is a scalar"),
        ({"weights": IDS}, r"weights is int32\[150,3\]; pass floats"),
        ({"w_down": ARRAYS["w_down"].mT}, r"must be \(experts, width, hidden\).*transposed"),
        ({"w_up": ARRAYS["w_up"][1:]}, r"w_up has shape \(4, 136, 200\).*needs \(5, 136, 200\)"),
        ({"w_up": None}, r"w_gate has shape.*needs \(5, 136, 400\)"),
        ({"b_down": ARRAYS["x"][0]}, r"b_down has shape \(136,\)"),
        ({"b_gate": ARRAYS["w_up"][:, 0]}, "b_up if and only if"),
        ({"interleaved": True}, "interleaved is for fused weights"),
        ({"transposed": "yes"}, "transposed is 'yes'; pass True or False"),
        ({"expert_offset": IDS}, "expert_offset has shape"),
        ({"activation": "swish"}, "activation is 'swish'; pass a function, or one of"),
        ({"activation": jnp.sin}, "uses the primitive sin"),
        ({"activation": lambda gate, up: (gate, up)}, "return one such value"),
    ],
)
def test_bad_arguments(changes, message):
    options = {name: changes[name] for name in changes.keys() - {"ids"}}
    with pytest.raises((TypeError, ValueError), match=message):
        ours(ARRAYS | options, changes.get("ids", IDS))


def test_a_ufunc_of_two_gets_the_gate_and_up():
    assert_equal(*(ours(ARRAYS, IDS, activation=f) for f in (jnp.multiply, lambda gate: gate)))


def test_an_activation_takes_no_traced_value():
    with pytest.raises(TypeError, match="array from its closure"):
        jax.jit(lambda slope: ours(ARRAYS, IDS, activation=lambda gate: slope * gate))(2.0)


def test_a_second_derivative_is_an_error():
    def total(function):
        return lambda x: function(x).astype(np.float32).sum()

    first = jax.grad(total(lambda x: ours(ARRAYS | {"x": x}, IDS)))
    with pytest.raises(TypeError, match="first derivatives in reverse mode alone"):
        jax.grad(total(first))(ARRAYS["x"])
