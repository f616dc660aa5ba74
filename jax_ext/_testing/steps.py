"""Whole training steps of the examples' decoder, side by side. It needs Flax and Optax."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jax_ext._testing import decoder, timer

ROUNDS, QUEUED = 5, 3
_SCHEDULE = optax.linear_schedule(0, 1e-4, 20)


def contenders() -> dict[str, decoder.Ops]:
    """Ours compile first, or they would find XLA's tuning of the shared parts done."""
    return {
        "jax_ext": decoder.with_jax_ext(False),
        "jax_ext, fp8": decoder.with_jax_ext(True),
        "plain JAX": decoder.Ops(),
    }


class Steps:
    """All devices split the batch and, as in FSDP, the state. The contenders share one state."""

    def __init__(
        self, config: decoder.Config, ways: Mapping[str, decoder.Ops], batch: int, sequence: int
    ) -> None:
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, 1, 1)), decoder.AXES)
        self._sharding = jax.NamedSharding(mesh, decoder.TOKENS)
        self._random_rows = np.random.default_rng(0).integers(
            0, config.vocabulary, (batch * mesh.size, sequence + 1), np.int32
        )
        self.programs: dict[str, Any] = {}
        self.compile_seconds: dict[str, float] = {}
        with jax.set_mesh(mesh):
            training = functools.partial(decoder.Training, config, learning_rate=_SCHEDULE)
            self._initial = jax.jit(training(decoder.Ops()).initial_state).lower().compile()
            types = self._initial.out_info, self._placed(self._random_rows)
            for name, ops in ways.items():
                start, step = time.perf_counter(), jax.jit(training(ops).step, donate_argnums=0)
                self.programs[name] = step.lower(*types).compile()
                self.compile_seconds[name] = time.perf_counter() - start

    def peak_bytes(self, name: str) -> int:
        memory = self.programs[name].memory_analysis()
        return int(memory.argument_size_in_bytes + memory.temp_size_in_bytes)

    def losses(self, name: str, batches: Iterable[np.ndarray] = ()) -> list[float]:
        """From the same start, by default of one step on random tokens."""
        state, found = self._initial(), []
        for rows in [*batches] or [self._random_rows]:
            state, loss = self.programs[name](state, self._placed(rows))
            found.append(float(loss))
        return found

    def milliseconds(self, gather: Callable[[Any], list[Any]] = lambda x: [x]) -> dict[str, float]:
        """On random tokens, which spread evenly over the experts."""
        state, rows = self._initial(), self._placed(self._random_rows)

        def turn(program: Any) -> None:
            nonlocal state
            for _ in range(QUEUED):
                state, loss = program(state, rows)
            jax.block_until_ready((state, loss))

        turns = {name: functools.partial(turn, x) for name, x in self.programs.items()}
        times = timer.medians(turns, functools.partial(timer.wall, gather=gather), ROUNDS)
        return {name: us / QUEUED / 1e3 for name, us in times.items()}

    def _placed(self, rows: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(rows.shape, self._sharding, rows.__getitem__)
