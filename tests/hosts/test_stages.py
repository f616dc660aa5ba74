"""Collectives across hosts without a GPU: their stages on lax, and what they are lowered to."""

import functools
import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, get_abstract_mesh
from ops.collectives import cases
from ops.overlap import cases as overlap_cases
from ops.overlap.test_overlap import SIDE, array, gathered, names_of
from ops.ragged_all_to_all import cases as ragged_cases
from support.arrays import whole_numbers
from support.mesh import assert_shards, line, per_rank, run_cases, sum_over_x, world

import jax_ext
from jax_ext._dispatch import topology
from jax_ext._ops.collective_matmul import in_parts
from jax_ext._ops.collective_matmul import rules as product_rules
from jax_ext._ops.collectives import network, rules, stages
from jax_ext._ops.collectives.reference import Pattern, with_lax
from jax_ext._ops.overlap import lowering
from jax_ext._ops.ragged_all_to_all import network as ragged_network
from jax_ext._ops.ragged_all_to_all import rules as ragged_rules

LAYOUTS = {
    "2x2": [0, 0, 1, 1],
    "4x1": [0, 1, 2, 3],
    "shuffled": [1, 0, 0, 1],
    "unequal": [0, 1, 0, 0],
}


def hosts_here(team):
    mesh = get_abstract_mesh()
    devices = np.reshape(jax.devices("cpu")[: mesh.size], mesh.axis_sizes)
    return topology.hosts_of(team._replica_groups(mesh), Mesh(devices, mesh.axis_names))


def put_on(hosts, patch):
    """The CPU then takes the stages that GPUs would, each by lax."""

    def staged(x, collective):
        found = hosts_here(collective.team)
        if not (found and stages.has_stages(collective, found)):
            return with_lax(x, collective)
        return stages.in_stages([x], collective, found, rules.bind_collective, in_parts=True)[0]

    patch.setattr(topology, "host_of", lambda device: hosts[device.id % len(hosts)])
    patch.setattr(rules, "with_lax", staged)
    patch.setattr(lowering, "PLATFORMS", ("cpu", "cuda"))
    patch.setattr(stages, "_PART_BYTES", 64 << 10)
    jax.clear_caches()


@pytest.fixture
def on_hosts(monkeypatch):
    yield functools.partial(put_on, patch=monkeypatch)
    jax.clear_caches()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_on_any_layout(on_hosts, layout):
    on_hosts(LAYOUTS[layout])
    for case in (cases.large_messages, cases.partial_permutations, cases.means_whose_sums_overflow):
        case(line())


@pytest.mark.parametrize(
    "case",
    [
        cases.reductions_of_each_dtype,
        cases.moves_keep_every_bit,
        cases.halves_are_summed_in_float32,
        cases.derivatives_equal_those_of_lax,
        cases.subgroups,
        overlap_cases.many_leaves,
        overlap_cases.every_start,
        overlap_cases.weights_are_prefetched,
    ],
    ids=lambda case: case.__name__,
)
def test_results(on_hosts, case):
    on_hosts(LAYOUTS["shuffled"])
    case(line())


def twelve_ranks():
    for hosts in ([0] * 12, np.random.default_rng(0).permutation([0, 1, 2] * 4), [0] * 8 + [1] * 4):
        put_on(hosts, pytest.MonkeyPatch())
        run_cases([cases.large_messages])


def test_twelve_ranks(run_alone):
    assert run_alone(twelve_ranks, JAX_NUM_CPU_DEVICES="12").count("large_messages") == 3


def test_rank_order_keeps_the_bits_of_one_host(on_hosts):
    on_hosts(LAYOUTS["shuffled"])
    x = np.random.default_rng(0).normal(size=(4, 5000)).astype(np.float32)
    with jax_ext.collective_tuning(rank_order=True):
        assert_shards(per_rank(line(), sum_over_x)(x), functools.reduce(np.add, x), bits=True)


def test_rounding_on_each_host_is_the_users_choice(on_hosts):
    on_hosts(LAYOUTS["2x2"])
    x = np.array([256, 1, -256, 0], jnp.bfloat16)
    halves = np.float16([60_000, 60_000, -60_000, -59_008])
    for rounds, want in [(False, 1), (True, 0)]:
        with jax_ext.collective_tuning(round_per_host=rounds):
            got = per_rank(line(), sum_over_x)([x, halves])
        assert_shards(got, [jnp.bfloat16(want), np.float16(992)])


def test_long_sums_keep_their_order():
    terms = np.random.default_rng(0).normal(size=(200, 7)).astype(np.float32)
    got = stages._total(jnp.asarray(terms), "sum", terms.dtype)
    np.testing.assert_array_equal(got, functools.reduce(np.add, terms))


def test_products_in_parts(monkeypatch, on_hosts):
    on_hosts(LAYOUTS["2x2"])
    monkeypatch.setattr(in_parts, "_LEAST_ROWS", 4)
    monkeypatch.setattr(product_rules, "gather_p", SimpleNamespace(bind=in_parts.gather))
    monkeypatch.setattr(product_rules, "scatter_p", SimpleNamespace(bind=in_parts.scatter))
    x, w = whole_numbers(0, (4, 2, 88, 16), limit=1), whole_numbers(1, (4, 16, 16), limit=1)

    def body(x, w):
        y = jax_ext.all_gather_matmul(x, w, "x", axis=1)
        return y, jax_ext.matmul_psum_scatter(y, w, "x", scatter_dimension=1)

    y = np.concatenate(np.float32(x), 1) @ np.float32(w)[:, None]
    z = (y @ np.float32(w)[:, None]).astype(x.dtype).astype(np.float32).sum(0)
    want = y.astype(x.dtype), np.stack(np.split(z.astype(x.dtype), 4, 1))
    assert_shards(per_rank(line(), body)(x, w), want)


def test_ragged_rounds_need_only_the_rows_that_they_count(monkeypatch, on_hosts):
    on_hosts(LAYOUTS["shuffled"])

    def copy_rows(x, rows, collective):
        def spoiled(x, counts):
            return jnp.where(counts > jax.lax.broadcasted_iota(int, x.shape, 1).T, x.T, 99).T

        return spoiled(with_lax(spoiled(x, rows[0]), collective), rows[1]).astype(x.dtype)

    monkeypatch.setattr(ragged_network, "copy_rows", copy_rows)
    monkeypatch.setattr(
        ragged_rules, "_axis", lambda peers: ragged_network.axis_of(peers, hosts_here(peers.team))
    )
    ragged_cases.ragged_slices_that_are_empty_or_touch(line())
    ragged_cases.ragged_gradients_add_rows_that_were_sent_twice(line())


@pytest.mark.parametrize(
    ("hosts", "blocks"),
    [
        ([[0, 1, 0, 1]], ((0, 2), (1, 3))),
        ([[0, 0, 0, 0, 1, 1]], ((0, 1), (2, 3), (4, 5))),
        ([[0, 0, 1, 1], [2, 3, 3, 3]], ((0,), (1,), (2,), (3,))),
        ([[0] * 12], (tuple(range(6)), tuple(range(6, 12)))),
        ([[0, 0], [1, 1]], None),
    ],
)
def test_blocks(monkeypatch, hosts, blocks):
    monkeypatch.setattr(topology, "_hosts", lambda *_: np.array(hosts))
    found = topology.hosts_of(np.array(hosts), world())
    assert (found and found.blocks) == blocks


@pytest.fixture
def two_by_two(monkeypatch):
    monkeypatch.setattr(topology, "host_of", lambda device: device.id // 2)
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_a_small_sum_is_three_launches(two_by_two):
    names = names_of(sum_over_x, [array(1000, dtype=np.float32)] * 20)
    assert names == ["psum_scatter", "network_copy", "all_gather"]


def test_a_large_gather_overlaps_its_own_stages(two_by_two):
    names = names_of(gathered, array(SIDE, SIDE))
    pairs = [*itertools.pairwise(names)]
    assert names.count("all_gather") == 8 and pairs.count(("done", "all_gather")) == 7


def test_both_stages_of_a_gather_run_beside_products(two_by_two):
    def body(x, w, later):
        for _ in range(3):
            x = jax_ext.matmul(x, w)
        return jax_ext.matmul(x, gathered(later))

    names = names_of(body, array(4 * SIDE, SIDE), array(SIDE, SIDE), array(SIDE // 4, SIDE))
    for stage in ("start network_copy", "start all_gather"):
        assert names[names.index(stage) + 1] == "matmul"


@pytest.mark.parametrize("product", [jax_ext.all_gather_matmul, jax_ext.matmul_psum_scatter])
def test_collective_products_still_overlap(two_by_two, product):
    running, beside = 0, []
    for name in names_of(lambda x, w: product(x, w, "x"), array(SIDE, SIDE), array(SIDE, SIDE)):
        running += name.startswith("start") - (name == "done")
        beside += [running > 0] * (name == "matmul")
    assert len(beside) == 4 and sum(beside) == 3


def test_the_faster_carrier_is_chosen():
    def by_gin(*job):
        return network.microseconds_by_gin(*job) <= network.microseconds_by_nccl(*job)

    assert by_gin(Pattern.ALL_GATHER, 2, 16) and by_gin(Pattern.ALL_TO_ALL, 16, 64 << 20)
    assert by_gin(Pattern.PERMUTE, 64, 4096) and not by_gin(Pattern.PERMUTE, 64, 64 << 20)
    assert not by_gin(Pattern.ALL_GATHER, 1 << 17, 16)
