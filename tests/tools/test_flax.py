"""Flax's own layers with our products, beside the same model without them."""

import functools
import pickle
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from ops.moe.test_sharded import grid, partition_as_gpus_do  # noqa: F401
from support.mesh import sharded

import jax_ext
from jax_ext import adopt

BF16, HIDDEN, HEADS, LAYERS = jnp.bfloat16, 256, 4, 2
X = np.random.default_rng(0).standard_normal((8, 16, HIDDEN)).astype(BF16)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(HEADS, dtype=BF16, use_bias=False)(x)
        heads = nn.DenseGeneral((HEADS, 128), dtype=BF16)(x)
        return x + nn.Dense(HIDDEN, dtype=BF16, name="down")(heads.reshape(*x.shape[:2], -1)), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        return nn.scan(nn.remat(LinenBlock), length=LAYERS, **axes)(name="layers")(x, None)[0]


def linen():
    """A model, its parameters, a function of a model that applies those, and its products."""
    model = LinenModel()
    return model, model.init(jax.random.key(0), X), lambda model: model.apply, 6


def with_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag behind JAX.

    class Block(nnx.Module):
        def __init__(self, rngs):
            common = {"dtype": BF16, "rngs": rngs}
            self.attention = nnx.MultiHeadAttention(
                HEADS, HIDDEN, use_bias=False, decode=False, **common
            )
            self.up = nnx.LinearGeneral(HIDDEN, (HEADS, 128), **common)
            self.mix = nnx.Einsum("bthk,hkd->btd", (HEADS, 128, HIDDEN), **common)
            self.down = nnx.Linear(HIDDEN, HIDDEN, **common)

        def __call__(self, x):
            x += self.attention(x)
            return x + self.down(self.mix(self.up(x)))

    def applying(model):
        graph = nnx.split(model)[0]
        layers = nnx.scan(
            nnx.remat(lambda x, block: block(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return lambda state, x: layers(x, nnx.merge(graph, state))

    model = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), LAYERS))
    return model, nnx.state(model), applying, 7


def with_gradients(apply, parameters, x):
    y, backward = jax.vjp(apply, parameters, x)
    return y, backward(x)


def fsdp_and_tensor(x):
    return P(None, "x", "y") if x.ndim > 2 and x.shape[1] > HEADS else P()


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("make", [linen, with_nnx])
def test_under_scan_and_remat_on_a_mesh(mesh_platform, make, fp8):
    (model, parameters, applying, count), mesh = make(), grid(AxisType.Auto, mesh_platform)
    ours, plain = applying(adopt(model, fp8=fp8)), applying(model)
    calls = jax_ext.explain(ours, parameters, X)
    assert sum(x.flops > 0 and ("fp8" in x.operation) == fp8 for x in calls) == count
    assert not jax_ext.explain(plain, parameters, X)

    want = jax.jit(functools.partial(with_gradients, plain))(parameters, X)
    spread = jax.tree.map(lambda x: sharded(mesh, np.asarray(x), fsdp_and_tensor(x)), parameters)
    got = jax.jit(functools.partial(with_gradients, ours))(spread, sharded(mesh, X, P("x")))
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert a.dtype == b.dtype
        a, b = (np.asarray(y, np.float32) for y in (a, b))
        assert np.linalg.norm(a - b) <= (0.25 if fp8 else 0.03) * np.linalg.norm(b)


@pytest.mark.parametrize("make", [linen, with_nnx])
def test_a_function_chooses_the_layers_in_fp8(make):
    model, parameters, applying, count = make()
    again = adopt(adopt(model, fp8=True), fp8=lambda path: path.endswith("down"))
    calls = [x for x in jax_ext.explain(applying(again), parameters, X) if x.flops]
    assert ["fp8" in x.operation for x in calls] == [False] * (count - 1) + [True]


def test_linen_keeps_its_parameters_and_its_own_products():
    def own(*operands, **options):
        return 0 * jax.lax.dot_general(*operands, **options)

    model = nn.Sequential([nn.Dense(8, dtype=BF16), nn.Dense(8, dtype=BF16, dot_general=own)])
    parameters, adopted = model.init(jax.random.key(0), X), adopt(model)
    jax.tree.map(np.testing.assert_array_equal, adopted.init(jax.random.key(0), X), parameters)
    assert not adopted.apply(parameters, X).any()
    assert len(jax_ext.explain(adopted.apply, parameters, X)) == 1
    assert not jax_ext.explain(model.apply, parameters, X)


class Parts(nn.Module):
    def setup(self):
        self.first = nn.jit(nn.Sequential)([nn.Dense(HIDDEN, dtype=BF16)])
        self.last = nn.Dense(HIDDEN, dtype=BF16)

    def __call__(self, x):
        return self.encode(self.first(x))

    def encode(self, x):
        return self.last(x)

    def apply(self, *args, **kwargs):
        return [super().apply(*args, **kwargs)]


class Around(nn.Module):
    @nn.compact
    def __call__(self, x):
        return adopt(Parts(), fp8=is_last)(nn.Dense(HIDDEN, dtype=BF16)(x))


def is_last(path):
    return path == "last"


def products(function):
    """Whether each of ours is in fp8."""
    return ["fp8" in x.operation for x in jax_ext.explain(function, X) if x.flops]


def test_every_way_to_call_a_linen_model():
    model = Parts()
    parameters, adopted = model.init(jax.random.key(0), X), adopt(model, fp8=is_last)
    bound = model.bind(parameters)
    for call in [
        lambda x: adopted.apply(parameters, x)[0],
        lambda x: adopted.bind(parameters)(x),
        lambda x: adopt(model.bind(parameters), fp8=is_last)(x),
        lambda x: nn.apply(lambda module: module(x), adopted)(parameters),
        lambda x: pickle.loads(pickle.dumps(adopted)).apply(parameters, x),
        lambda x: Around().init_with_output(jax.random.key(0), x)[0],
        lambda x: nn.Sequential([model, adopted]).init_with_output(jax.random.key(0), x)[0],
    ]:
        assert products(call) == [False, True]
        assert not products(lambda x: model.apply(parameters, x))
    assert isinstance(adopted.apply(parameters, X), list)
    assert products(lambda x: adopted.apply(parameters, x, method=Parts.encode)) == [True]
    assert products(lambda x: adopt(bound).encode(x) + bound.encode(x)) == [False]


def test_calls_in_two_threads_leave_a_bound_original_alone():
    """The second starts during the first, and ends after it."""
    entered = threading.Event()

    class Waiting(nn.Dense):
        def __call__(self, meanwhile):
            return meanwhile()

    class Model(nn.Module):
        def setup(self):
            self.layer = Waiting(HIDDEN)

        def __call__(self, meanwhile):
            return self.layer(meanwhile)

    bound, ended = Model().bind({}), threading.Event()
    adopted = adopt(bound, fp8=True)
    second = threading.Thread(target=adopted, args=[lambda: (entered.set(), ended.wait(10))])
    assert adopted(lambda: second.start() or entered.wait(10))
    ended.set()
    second.join()
    assert bound.layer.dot_general in (None, jax.lax.dot_general)


def test_a_layer_keeps_a_product_of_ours_that_it_chose():
    model = nn.Dense(HIDDEN, dtype=BF16, dot_general=jax_ext.fp8.dot_general)
    assert products(lambda x: adopt(model).init_with_output(jax.random.key(0), x)[0]) == [True]


def test_nnx_shares_its_variables():
    model, *_ = with_nnx()
    assert adopt(model).down.kernel is model.down.kernel


def test_bad_arguments():
    with pytest.raises(TypeError, match="model is a dict; pass an NNX or Linen module"):
        adopt({})
    with pytest.raises(TypeError, match="fp8 is 'yes'"):
        adopt(nn.Dense(8), fp8="yes")
