"""Long mixed runs of the collectives and the fused operations, for ranks that are threads."""

import random
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from ops.collectives.cases import ALGORITHMS

import jax_ext
from distributed.fused_recordings import Recording, fused_recordings
from jax_ext import _native
from jax_ext._testing import threads
from jax_ext._testing.check import AXIS
from jax_ext._testing.threads import BLOCKS, cuda

ELEMENTS = ["uint32", "float32", "bfloat16"]
PROGRAMS, STEPS, PLACES = 20, 50, 2
SLOT_BYTES, CHANNEL_SLOT_BYTES, STEP_BYTES = 8 << 20, 1 << 20, 32


class Call(NamedTuple):
    pattern: int
    element: int
    count: int
    attributes: _native.Attributes


def make_call(ranks, pattern, element, count, settings):
    """The patterns and elements of stress.cu."""
    function = [
        lambda x: jax_ext.psum(x, AXIS),
        lambda x: jax_ext.psum_scatter(x, AXIS),
        lambda x: jax_ext.all_gather(x, AXIS),
        lambda x: jax_ext.all_to_all(x, AXIS, 0, 0),
        lambda x: jax_ext.ppermute(x, AXIS, [(rank, rank + 1) for rank in range(ranks - 1)]),
    ][pattern]
    shape = jax.ShapeDtypeStruct(
        (ranks, count) if pattern in (1, 3) else (count,), ELEMENTS[element]
    )
    with jax_ext.collective_tuning(max_blocks=BLOCKS, **settings):
        return Call(pattern, element, count, threads.lower(function, ranks, shape))


def helper(name, ranks):
    @jax_ext.kernel(Path(__file__).with_name("stress.cu"), name=name)
    def call(*buffers):
        return jax_ext.Launch(args=buffers, outputs=buffers[-1], grid=8, block=512)

    return threads.lower(call, ranks, *[np.zeros(1, np.uint16)] * 4)


class Workload:
    """Builds one rank's programs, in which each call stands between a fill and a check."""

    def __init__(self, rank, helpers):
        self.rank, self.helpers = rank, helpers
        self.progress = rank.put(np.zeros(3, np.uint32))
        self.steps = rank.allocate(STEP_BYTES * PROGRAMS * STEPS * PLACES)
        self.used, self.images = 0, {}

    def program(self, calls, seed, base):
        steps, descriptions = [], b""
        for at, call in enumerate(calls):
            # Inputs and results trade places, so a buffer is reused at once.
            x, y = (base + SLOT_BYTES * ((at + side) % 2) for side in (0, 1))
            describe = self._recorded if isinstance(call, Recording) else self._computed
            (fill, check), description, buffers = describe(call, seed + at, x, y)
            step = self.steps + STEP_BYTES * (self.used + at)
            around = [step, self.progress, x, buffers[-1], buffers[-1]]
            steps += [(fill, around), (call.attributes, buffers), (check, around)]
            descriptions += description.ljust(STEP_BYTES)
        self.rank.write(self.steps + STEP_BYTES * self.used, np.frombuffer(descriptions, np.uint8))
        self.used += len(calls)
        return self.rank.program(steps)

    def on_both_channels(self, calls, started, seed, base):
        """Two programs. The second checks the calls that the first has started and awaited."""
        first, second = self.rank.program([]), self.rank.program([])
        for at, (call, is_started) in enumerate(zip(calls, started, strict=True)):
            x, y = (base + CHANNEL_SLOT_BYTES * (2 * at + side) for side in (0, 1))
            (fill, check), description, buffers = self._computed(call, seed + at, x, y)
            step, self.used = self.steps + STEP_BYTES * self.used, self.used + 1
            self.rank.write(step, np.frombuffer(description, np.uint8))
            around = [step, self.progress, x, buffers[-1], buffers[-1]]
            first.append(fill, around)
            first.append(call.attributes, buffers, is_started=is_started)
            (second if is_started else first).append(check, around)
        return first, second

    def _computed(self, call, seed, x, y):
        step = [call.pattern, call.element, self.rank.index, self.rank.size, call.count, seed]
        return self.helpers[:2], np.int32(step).tobytes(), [x, x if call.pattern == 0 else y]

    def _recorded(self, call, seed, memory, _):
        images = call.images[self.rank.index]
        if id(call) not in self.images:
            self.images[id(call)] = self.rank.put(images)
        fields = [images.shape[-1], *call.bounds, seed, self.rank.index]
        description = np.uint64(self.images[id(call)]).tobytes() + np.uint32(fields).tobytes()
        return self.helpers[2:], description, [memory + 2 * at for at in call.places]

    def begin_round(self, number):
        cuda("cuMemsetD32Async", self.progress, number, 1, self.rank.stream)

    def assert_right(self, calls):
        _, wrong, checked = self.rank.read(self.progress, 3, np.uint32)
        assert (wrong, checked) == (0, calls), f"{wrong} wrong in {checked} of {calls} calls"


def helpers(ranks):
    return [helper(name, ranks) for name in ("fill", "check", "fill_recorded", "check_recorded")]


def mixed_calls(ranks):
    reductions = [(0, 1, 1), (0, 2, 1003), (0, 0, 9000), (0, 1, 70_001), (1, 1, 4), (1, 2, 20_000)]
    moves = [(pattern, 0, count) for pattern in (2, 3, 4) for count in (4, 2500, 30_000)]
    return [
        make_call(ranks, *call, settings) for call in reductions + moves for settings in ALGORITHMS
    ]


def stress_channels(ranks, total=100_000):
    """Half the calls run on the side stream, and the fills dawdle at random."""
    calls, kernels, script = mixed_calls(ranks), helpers(ranks), random.Random(ranks)
    scripts = [
        (script.choices(calls, k=STEPS), script.choices([False, True], k=STEPS), 1000 * at)
        for at in range(PROGRAMS)
    ]

    def body(rank):
        whims, work = random.Random(rank.index), Workload(rank, kernels)
        base = rank.allocate(2 * STEPS * CHANNEL_SLOT_BYTES)
        programs = [x for script in scripts for x in work.on_both_channels(*script, base)]
        rank.settle()
        for program in programs:
            program.initialize(rank.stream)
        rank.settle()
        for number in range(total // (PROGRAMS * STEPS)):
            work.begin_round(number)
            for program in programs:
                time.sleep(0.002 * (whims.random() < 0.01))
                rank.run(program)
        work.assert_right(total)

    threads.run(ranks, body)
    assert _native.counters()["calls_aside"] > ranks * total // 3
    print(f"{total} calls on {ranks} ranks were right")


def stress(ranks, total=100_000):
    calls, kernels = [*mixed_calls(ranks), *fused_recordings(ranks)], helpers(ranks)
    script = random.Random(ranks)
    sequences = [script.choices(calls, k=STEPS) for _ in range(PROGRAMS)]

    def body(rank):
        whims, work = random.Random(rank.index), Workload(rank, kernels)
        bases = [rank.allocate(3 * SLOT_BYTES) + 256 * whims.randrange(4096) for _ in range(PLACES)]
        programs = [
            [work.program(sequence, 1000 * at, base) for base in bases]
            for at, sequence in enumerate(sequences)
        ]
        rank.settle()
        graphs = {}
        for program in sum(programs, []):  # noqa: RUF017
            program.initialize(rank.stream)
            graphs[program] = rank.capture(program.execute)

        def usage():
            rank.settle()
            counters = _native.counters()
            used = cuda("cuMemGetInfo"), counters["windows"], counters["workspace_bytes"]
            rank.rendezvous()
            return used

        rank.settle()
        for number in range(total // (PROGRAMS * STEPS)):
            work.begin_round(number)
            # Each rank decides alone where its buffers are, and whether it replays a graph.
            for program in map(whims.choice, programs):
                time.sleep(0.002 * (whims.random() < 0.02))
                program.initialize(rank.stream)
                if whims.random() < 0.75:
                    rank.replay(graphs[program])
                else:
                    program.execute(rank.stream)
            if number == 4:
                early = usage()
        assert usage() == early
        work.assert_right(total)

    threads.run(ranks, body)
    assert _native.counters()["table_updates"] > total // STEPS, "peers' buffers hardly moved"
    print(f"{total} calls on {ranks} ranks were right")
