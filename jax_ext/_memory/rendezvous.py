"""An all-gather of a few words between the processes of a mesh."""

import contextlib
import secrets
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding

from jax_ext import _native

type Words = Sequence[int]  # MESSAGE_WORDS of them, each below 2 ** 64.
type AllGather = Callable[[Words], Sequence[Words]]


def _message(word: int = 0) -> Words:
    return [word] * _native.MESSAGE_WORDS


def connect(mesh: Mesh) -> AllGather:
    """Collective. `mesh` has one axis. Processes that share /dev/shm leave the devices alone."""
    processes, firsts = np.unique([d.process_index for d in mesh.devices], return_index=True)
    if len(processes) == 1:
        return lambda words: [words]
    replicate = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))

    def through_xla(words: Words) -> Sequence[Words]:
        row = np.array([words], np.uint64).view(np.uint32)
        split = NamedSharding(mesh, P(*mesh.axis_names))
        with jax.set_mesh(mesh):
            rows = jax.make_array_from_callback((mesh.size, row.size), split, lambda _: row)
            return np.asarray(replicate(rows))[firsts].view(np.uint64).tolist()

    if len(processes) > _native.MAX_RANKS:
        return through_xla
    name = f"/jax_ext-heap-{through_xla(_message(secrets.randbits(64)))[0][0]}"
    exchange, rank = None, processes.tolist().index(jax.process_index())
    with contextlib.suppress(RuntimeError):  # The others must hear of it, and not wait for us.
        exchange = _native.HostExchange(name, rank, len(processes))
    through_xla(_message())
    sealed = through_xla(_message(int(exchange is not None and exchange.seal())))
    return exchange.all_gather if exchange and np.all(sealed) else through_xla
