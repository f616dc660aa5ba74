"""The choice of a collective's algorithm, and the machine code of each."""

import jax
import numpy as np
import pytest
from support.kernels import disassemble, lowered, spills
from support.mesh import sum_over_x

import jax_ext
from jax_ext import _native, collective_tuning
from jax_ext._kernel import lowering
from jax_ext._ops.collectives.algorithm import THREADS, choose_algorithm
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


def test_every_schedule_covers_its_packets_and_fits():
    random = np.random.default_rng(0)
    for _ in range(5000):
        pattern, ranks = Pattern(random.integers(5)), int(random.integers(2, 9))
        packets, push, one_shot, blocks = (int(2 ** random.uniform(0, n)) for n in (20, 26, 26, 9))
        chosen = choose_algorithm(pattern, ranks, packets, Tuning(push, one_shot, blocks), 132)
        assert chosen.packets * (ranks if chosen.shares_result else 1) >= packets
        assert 1 <= chosen.blocks <= min(blocks, 132)
        if chosen.pushes:
            row, lanes = chosen.threads
            assert ranks <= row * lanes <= THREADS
            each = -(-chosen.packets // chosen.blocks)
            assert each <= chosen.items * row
            assert each * (chosen.blocks - 1) < chosen.packets
            assert chosen.blocks <= _native.MAILBOX_BLOCKS
            assert each * (1 + chosen.shares_result) <= _native.INBOX_PACKETS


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
    ],
)
def test_bad_settings(settings, error):
    with pytest.raises(error, match=next(iter(settings))), collective_tuning(**settings):
        pass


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


def test_a_tail_is_stored_as_bits(machine_codes):
    codes = machine_codes(by_each_algorithm(sum_over_x), 4, (21,), "float16")
    assert len(codes) == 3 and not any("F2I" in code for code in codes)
