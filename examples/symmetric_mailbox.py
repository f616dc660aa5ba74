"""A mailbox that lasts across jitted steps: each rank gets what its neighbour sent a step ago.

The kernel has no barrier. A rank waits only for a neighbour that is a whole step behind.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jax_ext
from jax_ext._testing import processes

AXIS = "ring"
WORDS = 256

SOURCE = """
#include <jax_ext/collective.cuh>
using namespace jax_ext;

struct Mailbox {
  unsigned steps;
  unsigned posted, taken;  // The steps in which the previous rank has written, and the next read.
  unsigned slots[2][WORDS];
};

__global__ void pass_on(const __grid_constant__ Team team, Shared<unsigned> words,
                        const unsigned* message, unsigned* received) {
  auto box = [&](int ahead) -> Mailbox& {
    return *reinterpret_cast<Mailbox*>(words.on((team.rank + team.size + ahead) % team.size));
  };
  Mailbox &mine = box(0), &next = box(1), &previous = box(-1);
  const unsigned step = mine.steps;

  team.wait(&mine.taken, step);  // The slot is free.
  next.slots[step % 2][threadIdx.x] = message[threadIdx.x];
  team.signal(&next.posted, step + 1);

  team.wait(&mine.posted, step);  // The last step's message is here.
  received[threadIdx.x] = mine.slots[(step + 1) % 2][threadIdx.x];
  team.signal(&previous.taken, step + 1);
  if (threadIdx.x == 0) mine.steps = step + 1;
}
"""
HEADER = 3


def with_lax(mailbox: jax.Array, message: jax.Array) -> tuple[jax.Array, jax.Array]:
    size, step = lax.axis_size(AXIS), mailbox[0]
    slots = mailbox[HEADER:].reshape(2, WORDS)
    arrived = lax.ppermute(message, AXIS, [(rank, (rank + 1) % size) for rank in range(size)])
    updated = [jnp.full(HEADER, step + 1), slots.at[step % 2].set(arrived).ravel()]
    return jnp.concatenate(updated), slots[(step + 1) % 2]


@jax_ext.kernel(SOURCE, reference=with_lax)
def pass_on(mailbox: jax_ext.Buffer, message: jax_ext.Buffer) -> jax_ext.Launch:
    received = jax_ext.Buffer(message.shape, message.dtype)
    return jax_ext.Launch(
        args=[jax_ext.Team(AXIS), jax_ext.Shared(mailbox, symmetric=True), message, received],
        outputs=(mailbox, received),
        grid=1,
        block=WORDS,
        constants={"WORDS": WORDS},
    )


def run(options: argparse.Namespace) -> None:
    ranks = jax.device_count()
    mesh = jax.make_mesh((ranks,), (AXIS,))
    split = jax.NamedSharding(mesh, P(AXIS))

    def message(rank: jax.Array, step: jax.Array) -> jax.Array:
        return ((step * ranks + rank) * WORDS + jnp.arange(WORDS)).astype(np.uint32)

    # Donated, or XLA would have to update a copy.
    @functools.partial(jax.jit, donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=(P(AXIS), P()), out_specs=P(AXIS))
    def advance(mailbox: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        rank = lax.axis_index(AXIS)
        mailbox, received = pass_on(mailbox, message(rank, step))
        want = jnp.where(step > 0, message((rank - 1) % ranks, step - 1), 0)
        return mailbox, (received == want).all(keepdims=True)

    mailbox = jax_ext.symmetric.zeros(ranks * (HEADER + 2 * WORDS), np.uint32, split)
    address = mailbox.addressable_data(0).unsafe_buffer_pointer()
    for step in range(options.steps):
        mailbox, right = advance(mailbox, step)
        assert all(shard.data for shard in right.addressable_shards)

    route = "the reference, without a GPU"
    if jax.default_backend() == "gpu":
        assert mailbox.addressable_data(0).unsafe_buffer_pointer() == address
        route = f"the kernel, and the mailbox is still at {address:#x}"
    processes.say(f"{options.steps} steps round a ring of {ranks} with {route}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=processes.positive, default=200)
    processes.main(run, parser)
