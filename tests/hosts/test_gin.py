"""What a kernel with GIN is compiled and lowered to, and what it is refused."""

import functools
import re

import jax
import numpy as np
import pytest
from ops.overlap.test_overlap import array, module_of
from ring_across_hosts import SOURCE, ring_put
from ring_shift import ring_shift

import jax_ext
from hosts import gin_cases
from hosts.test_stages import two_by_two  # noqa: F401
from jax_ext import Gin, Team
from jax_ext._compiler import Source, gin_headers, nvcc, nvidia
from jax_ext._dispatch import topology

EVERY_CALL = """
#include <jax_ext/gin.cuh>

extern "C" __global__ void k(const __grid_constant__ ncclDevComm comm, ncclWindow_t w, size_t n) {
  const ncclGin gin(comm, 0);
  const ncclTeam all = ncclTeamWorld(comm);
  gin.put(all, 1, w, n, w, 2 * n, n, ncclGin_StrongSignalAdd{3, n}, ncclGin_WeakCounterInc{5});
  gin.putValue(all, 2, w, n, uint64_t(n), ncclGin_WeakSignalInc{7});
  gin.signal(all, 3, ncclGin_StrongVASignalInc{w, n});
  gin.get(all, 4, w, n, w, 3 * n, n);
  gin.waitSignal(ncclCoopThread(), 3, n);
  gin.waitCounter(ncclCoopThread(), 5, n);
  gin.flush(ncclCoopThread());
}
"""


@pytest.mark.skipif(not nvcc.find(), reason="needs nvcc")
def test_nvrtc_gives_the_instructions_of_nvcc_for_every_back_end():
    """So the descriptors that a network card or the proxy reads are laid out as NCCL's own."""
    source = Source("k", EVERY_CALL, "k.cu")

    def instructions(compiler):
        options = [f"-arch={nvidia.architecture(90)}"]
        ptx = compiler(gin_headers.DEFINITION, EVERY_CALL, "k", options, None).ptx
        (body,) = re.findall(r"\.entry k\(.*?\n\}\n", ptx, re.DOTALL)
        return re.sub(r"//.*|_ZZ?N\w+", "", body).split()

    ours = instructions(source._nvrtc)
    assert ours == instructions(source._nvcc)
    assert "dbrec_head_16b;" in ours  # Of GDAKI.


def test_a_program_stores_what_its_kernel_needs(two_by_two):  # noqa: F811
    text = str(module_of(gin_cases.by_nccl, array(8, dtype=np.int32)))
    assert "gin = dense<[1, 1, 1, 1, 0, 0]>" in text and "wide = 1" in text
    assert "staged = dense<[0, 32, 1, 0, 1, 32, 0, 1]>" in text
    assert "memory_spaces" not in text  # XLA need not copy them too.


@pytest.mark.parametrize(
    ("owners", "groups", "stored"),
    [
        ([0, 0, 0, 0], [[0, 1, 2, 3]], None),
        ([0, 0, 0, 0], [[0], [1], [2], [3]], None),
        ([0, 1, 2, 3], [[0, 2], [1, 3]], None),
        ([0, 0, 1, 1], [[1, 0], [2, 3]], None),
        ([0, 0, 0, 0], [[0, 1], [2, 3]], ([0, 1, 2, 3], 4)),
        ([1, 0, 0, 1], [[0, 1], [2, 3]], ([1, 2, 0, 3], 2)),
        ([0, 0, 0, 1], [[0, 2], [1, 3]], ([0, 1, 2, 3], 4)),
    ],
)
def test_a_call_links_the_gpus_of_each_process(monkeypatch, owners, groups, stored):
    @jax_ext.kernel(gin_cases.SOURCE)
    def misuse(x):
        team = Team("x", axis_index_groups=groups, gin=Gin())
        return jax_ext.Launch(args=[team, x, 0, 0], outputs=x, grid=1, block=32)

    monkeypatch.setattr(topology, "process_of", lambda device: owners[device.id])
    text = str(module_of(misuse, array(8, dtype=np.int32)))
    found = re.findall(r"process_size = (\d+).*?processes = dense<(.*?)>", text)
    assert found == ([(str(stored[1]), str(stored[0]))] if stored else [])


@pytest.mark.parametrize(("processes", "stored"), [(1, [[0, 1, 2, 3]]), (4, None)])
def test_an_abstract_mesh_is_linked_whole_unless_gpus_have_a_process_each(
    monkeypatch, processes, stored
):
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    got = topology.processes_of(np.array([[0, 2], [1, 3]]), jax.sharding.AbstractMesh((4,), ("x",)))
    np.testing.assert_equal(got, stored)


def test_a_stored_call_is_small():
    assert len(str(module_of(functools.partial(ring_put, axis_name="x"), array(8)))) < 300_000


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"signals": -1}, ValueError, "signals is -1; use 0 to 65536"),
        ({"contexts": 0}, ValueError, "contexts is 0; use 1 to 64"),
        ({"barriers": 1.5}, TypeError, "barriers takes integers"),
        ({"rail_only": 1}, TypeError, "rail_only is 1; pass True or False"),
    ],
)
def test_bad_needs(options, error, words):
    with pytest.raises(error, match=words):
        Gin(**options)


def test_gin_takes_a_gin():
    with pytest.raises(TypeError, match=r"gin is True; pass a jax_ext\.Gin"):
        module_of(lambda x: Team("x", gin=True), array(8))


def test_the_header_needs_the_declaration():
    @jax_ext.kernel(SOURCE)
    def ring_put(x):
        args = [Team("x"), jax_ext.Shared(x), jax_ext.Shared(x), 1]
        return jax_ext.Launch(args=args, outputs=x, grid=1, block=32, constants={"T": x.dtype})

    with pytest.raises(jax_ext.CompileError, match=r"pass Team\(axis_name, gin="):
        module_of(ring_put, array(8))


def test_a_kernel_without_gin_does_not_span_hosts(two_by_two):  # noqa: F811
    with pytest.raises(RuntimeError, match="not known to be on one host; give its Team a gin"):
        module_of(functools.partial(ring_shift, axis_name="x"), array(8))
