"""Programs that outlive their process: in JAX's persistent cache, and exported."""

import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from kernel.test_im2col import PLANE
from support.arrays import assert_equal
from support.kernels import GATHERED, lower_for_gpu
from support.mesh import assert_shards, sharded, world

import jax_ext
from compat.stored_programs import (
    OPERANDS,
    RANKS,
    dispatched,
    export,
    on_one_device,
    on_ranks,
    stored,
)
from jax_ext import _native
from jax_ext._compiler import nvidia


def forbid_compiling():
    nvidia.compile_source = lambda *_: pytest.fail("compiled CUDA")


def on_mesh(mesh):
    return sharded(mesh, OPERANDS[0]), sharded(mesh, OPERANDS[1], P())


def expected_on_ranks():
    x, w = (jnp.float32(operand) for operand in OPERANDS)
    total = jnp.tile(sum(jnp.split(x, RANKS)), (RANKS, 1))
    gathered = jnp.tile(x, (RANKS, 1))
    results = [total, gathered, gathered @ w, sum(jnp.split(x @ w, RANKS)), total + x]
    return [jnp.bfloat16(result) for result in results]


def expected_after_dispatch():
    copies = 1 + np.arange(len(OPERANDS[0]))[:, None] % 2
    return [(np.float32(OPERANDS[0]) * copies).astype(jnp.bfloat16)] * 2


@pytest.mark.parametrize(
    ("name", "since"),
    [
        ("one_device", 1),
        ("ranks", 1),
        ("patches", 1),
        ("symmetric", 1),
        ("checked", 2),
        ("structs", 2),
        ("overlapped", 2),
        ("across_hosts", 2),
        ("dispatched", 2),
    ],
)
def test_fixtures_open(name, since):
    for version, exported in enumerate(stored(name, since), since):
        text = exported.mlir_module()
        assert set(re.findall(r"\bformat = (\d+)", text)) == {str(version)}
        assert not re.search(r'loc\("/', text)


def test_expected_results_are_those_of_lax():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:RANKS], "x")
    assert_equal(jax.jit(on_ranks(mesh))(*on_mesh(mesh)), expected_on_ranks())
    assert_equal(jax.jit(dispatched(mesh))(on_mesh(mesh)[0]), expected_after_dispatch())


def test_lowering_gives_the_same_program_each_time():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:RANKS], "x")
    first = lower_for_gpu(on_ranks(mesh), *on_mesh(mesh))
    jax.clear_caches()
    assert lower_for_gpu(on_ranks(mesh), *on_mesh(mesh)) == first


def test_export_on_an_auto_mesh_says_what_to_do():
    operands = on_mesh(jax.sharding.Mesh(jax.devices("cpu"), "x"))
    with pytest.raises(RuntimeError, match=r"exported program.*use an Explicit mesh"):
        export(jax_ext.matmul, *operands)
    explicit = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    assert "@jax_ext_launch" in export(jax_ext.matmul, *on_mesh(explicit)).mlir_module()


def test_symbolic_shapes_are_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 64"), jnp.bfloat16)
    with pytest.raises(TypeError, match=r"operand 0 is .*m,64.*once for each shape"):
        export(jax_ext.matmul, x, OPERANDS[1])


@pytest.mark.gpu
def test_newer_format_is_refused(monkeypatch):
    newer = _native.FORMAT_VERSION + 1
    monkeypatch.setattr(_native, "FORMAT_VERSION", newer)
    exported = export(lambda x, w: jax_ext.matmul(x[:72], w), *OPERANDS)
    with pytest.raises(Exception, match=f"stored in format {newer}.*upgrade jax_ext"):
        exported.call(*OPERANDS)


def run_fixtures():
    forbid_compiling()
    mesh = jax.sharding.Mesh(jax.devices()[:RANKS], "x")
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        alone, together = on_one_device(*OPERANDS), expected_on_ranks()
    for exported in stored("one_device"):
        assert_equal(exported.call(*OPERANDS), alone)
    for exported in stored("ranks"):
        assert_shards(jax.jit(exported.call)(*on_mesh(mesh)), together)
    for exported in stored("patches"):
        tiles = np.concatenate([PLANE.tiles(PLANE.images())] * RANKS)
        assert_shards(exported.call(sharded(mesh, PLANE.images(), P())), (tiles, tiles))
    for exported in stored("symmetric"):
        x = jax_ext.symmetric.put(on_mesh(mesh)[0])
        assert_shards(jax.jit(exported.call, donate_argnums=0)(x), together[0])
    for exported in stored("structs", since=2):
        assert_equal(exported.call(*GATHERED.operands), GATHERED.result.ravel()[::-1])
    for exported in stored("checked", since=2):
        x, w = (np.float32(operand) for operand in OPERANDS)
        mean = np.tile(sum(np.split(x, RANKS)) / RANKS, (RANKS, 1)).astype(jnp.bfloat16)
        swapped = np.concatenate(np.split(OPERANDS[0], RANKS)[::-1])
        assert_shards(jax.jit(exported.call)(*on_mesh(mesh)), [mean, swapped, x @ w])
    for exported in stored("overlapped", since=2):
        total = np.float32(together[0])
        rows = np.tile(total[:3], (RANKS, 1))
        want = [jnp.bfloat16(x @ w), together[1], together[0], rows, 3 * x]
        assert_shards(jax.jit(exported.call)(*on_mesh(mesh)), want)
    for exported in stored("dispatched", since=2):
        assert_shards(jax.jit(exported.call)(on_mesh(mesh)[0]), expected_after_dispatch())
    run_fixtures_with_gin()


def run_fixtures_with_gin():
    forbid_compiling()
    x, _ = on_mesh(jax.sharding.Mesh(jax.devices()[:RANKS], "x"))
    shifted = np.roll(OPERANDS[0], len(x) // RANKS, 0)
    for exported in stored("across_hosts", since=2):
        assert_shards(jax.jit(exported.call)(x), [shifted, np.tile(OPERANDS[0], (RANKS, 1))])
    assert _native.counters()["staged_calls"]


@pytest.mark.gpu
@pytest.mark.parametrize(("body", "hosts"), [(run_fixtures, None), (run_fixtures_with_gin, [0, 1])])
def test_fixtures_run(run_ranks, tmp_path, body, hosts):
    run_ranks(body, RANKS, hosts=hosts, environment={"JAX_EXT_CACHE_DIR": str(tmp_path / "empty")})


def store_or_load():
    path, mesh = Path(os.environ["FOLDER"], f"exported{jax.process_index()}"), world()
    operands = on_mesh(mesh)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        want = expected_on_ranks()
        product = jnp.matmul(*OPERANDS)
    if loads := path.exists():
        forbid_compiling()
    else:
        path.write_bytes(export(on_ranks(mesh), *operands).serialize())

    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    both = jax.jit(lambda x, w: (on_ranks(mesh)(x, w), jax_ext.matmul(x, w)))
    program = both.lower(*operands).compile()
    assert ("/jax/compilation_cache/cache_hits" in events) == loads or jax.process_index(), events
    assert_shards(program(*operands), (want, product))
    assert_shards(jax.export.deserialize(bytearray(path.read_bytes())).call(*operands), want)


@pytest.mark.gpu
def test_fresh_processes_compile_no_cuda(run_ranks, tmp_path):
    environment = {
        "FOLDER": str(tmp_path),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for _ in range(2):
        run_ranks(store_or_load, RANKS, environment=environment)
