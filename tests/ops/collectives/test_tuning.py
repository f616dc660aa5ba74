"""The choice of a collective's algorithm, and the machine code of each."""

import jax
import numpy as np
import pytest
from support.kernels import disassemble, lowered, spills
from support.mesh import sum_over_x

import jax_ext
from jax_ext import _native, collective_tuning
from jax_ext._cli import tune
from jax_ext._kernel import lowering
from jax_ext._ops.collectives.algorithm import THREADS, choose_algorithm, push_in_rounds
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.collectives.tuning import Tuning, current_tuning
from ops.collectives.cases import by_each_algorithm, whole_family

KIB = 1024


def algorithm(pattern, ranks, size, **settings):
    chosen = choose_algorithm(pattern, ranks, size // 16, Tuning(**settings), 132)
    return "direct" if not chosen.pushes else "two shots" if chosen.shares_result else "one shot"


@pytest.mark.parametrize(
    ("pattern", "ranks", "size", "settings", "want"),
    [
        # With two ranks, two shots would send no less.
        (Pattern.ALL_REDUCE, 2, 512 * KIB, {}, "one shot"),
        (Pattern.ALL_REDUCE, 8, 48 * KIB, {}, "one shot"),
        (Pattern.ALL_REDUCE, 8, 50 * KIB, {}, "two shots"),
        (Pattern.ALL_REDUCE, 8, 50 * KIB, {"one_shot_bytes": 512 * KIB}, "one shot"),
        (Pattern.ALL_REDUCE, 8, 600 * KIB, {}, "direct"),
        (Pattern.ALL_GATHER, 8, 146 * KIB, {}, "one shot"),
        (Pattern.ALL_GATHER, 8, 147 * KIB, {}, "direct"),
        (Pattern.ALL_TO_ALL, 4, 16, {"push_bytes": 0}, "direct"),
        (Pattern.PERMUTE, 8, 1 << 30, {"push_bytes": 1 << 40}, "direct"),
    ],
)
def test_thresholds_follow_the_bytes_on_a_link(pattern, ranks, size, settings, want):
    assert algorithm(pattern, ranks, size, **settings) == want


def assert_fits(push, ranks):
    row, lanes = push.threads
    assert ranks <= row * lanes <= THREADS and push.piece <= push.items * row
    assert push.blocks <= _native.MAILBOX_BLOCKS
    assert push.piece * (1 + push.shares_result) <= _native.INBOX_PACKETS


def test_every_schedule_covers_its_packets_and_fits():
    random = np.random.default_rng(0)
    for _ in range(5000):
        pattern, ranks = Pattern(random.integers(5)), int(random.integers(2, 9))
        packets, push, one_shot, blocks = (int(2 ** random.uniform(0, n)) for n in (20, 26, 26, 9))
        tuning = Tuning(push_bytes=push, one_shot_bytes=one_shot, max_blocks=blocks)
        chosen = choose_algorithm(pattern, ranks, packets, tuning, 132)
        assert 1 <= chosen.blocks <= min(blocks, 132)
        if chosen.pushes:
            chunk = -(-packets // ranks) if chosen.shares_result else packets
            assert chosen.piece * (chosen.blocks - 1) < chunk <= chosen.piece * chosen.blocks
            assert_fits(chosen, ranks)
        several = [int(2 ** random.uniform(0, 16)) for _ in range(random.integers(2, 40))]
        chosen = push_in_rounds(pattern, ranks, several, tuning, 132)
        assert 1 <= chosen.blocks <= blocks
        assert_fits(chosen, ranks)


def test_settings_nest_and_retrace():
    traced = []
    run = jax.jit(lambda: traced.append(current_tuning()))
    with collective_tuning(push_bytes=5), collective_tuning(max_blocks=3):
        run()
    run()
    assert traced == [Tuning(push_bytes=5, max_blocks=3), Tuning()]


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"max_blocks": 0}, ValueError),
        ({"max_multiprocessors": 0}, ValueError),
        ({"push_bytes": -1}, ValueError),
        ({"push_bytes": 1.5}, TypeError),
        ({"rank_order": 1}, TypeError),
    ],
)
def test_bad_settings(settings, error):
    with pytest.raises(error, match=next(iter(settings))), collective_tuning(**settings):
        pass


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_settings_that_are_not_named(tmp_path, encoding):
    path = tmp_path / "my tuning.json"
    path.write_text('{\r\n"push_bytes": 7,\r\n"max_blocks": 3}\r\n', encoding)
    with collective_tuning(str(path), max_blocks=5):
        assert current_tuning() == Tuning(push_bytes=7, max_blocks=5)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"blocks": 1}', '{"max_blocks": 0}', '{"push_bytes": "1"}']
)
def test_a_bad_file_is_named(tmp_path, text):
    (path := tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.json' holds no tuning"), collective_tuning(path):
        pass


def test_tuned_thresholds_choose_the_fastest_routes():
    times = {
        8 * KIB: {"one shot": 2, "two shots": 3, "direct": 6},
        64 * KIB: {"one shot": 3, "two shots": 4, "direct": 6},
        256 * KIB: {"one shot": 7, "two shots": 5, "direct": 6},
        1024 * KIB: {"two shots": 9, "direct": 8, "switch": 20},
        8192 * KIB: {"direct": 50, "switch": 45},
    }
    found = tune.thresholds(times, 4)
    assert found["switch_bytes"] == 8192 * KIB
    chosen = [algorithm(Pattern.ALL_REDUCE, 4, size, **found) for size in times]
    assert chosen == ["one shot", "one shot", "two shots", "direct", "direct"]
    assert tune.thresholds({KIB: {"direct": 1}}, 4)["switch_bytes"] == tune.NEVER


@pytest.fixture
def machine_codes(plans):
    """Lowers a function of one array, and disassembles the kernels that it calls."""

    def lower(function, ranks, shape, dtype):
        plans.clear()
        lowered(function, jax.sharding.AbstractMesh((ranks,), ("x",)), shape, dtype=dtype)
        return [disassemble(binary.cubin) for binary in set(map(lowering.build, plans))]

    return lower


@pytest.mark.parametrize(("ranks", "count"), [(2, 1 << 17), (3, 3), (8, 8192), (8, 1 << 20)])
def test_kernels_keep_to_registers_and_wide_accesses(machine_codes, ranks, count):
    codes = machine_codes(lambda x: whole_family(jax_ext, x), ranks, (ranks, count), "bfloat16")
    assert len(codes) == 5
    assert all("STG.E.128" in code and not spills(code) for code in codes)


@pytest.mark.parametrize("count", [5, 1 << 20])
def test_kernels_of_several_arrays_keep_to_registers(machine_codes, count):
    def body(x):
        tree = [x, x.astype("float32"), x.astype("int32")]
        future = jax_ext.all_gather_start(tree, "x")
        return jax_ext.psum(tree, "x"), jax_ext.all_to_all(tree, "x", 0, 0), x @ x.T, future

    codes = machine_codes(body, 8, (8, count), "bfloat16")
    assert len(codes) == 3 and not any(map(spills, codes))
    assert any("UBLKCP" in code for code in codes) == (count > 5)


def test_a_tail_is_stored_as_bits(machine_codes):
    codes = machine_codes(by_each_algorithm(sum_over_x), 4, (21,), "float16")
    assert len(codes) == 3 and not any("F2I" in code for code in codes)
