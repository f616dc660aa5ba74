"""The symmetric heap of one sequence of devices. The native runtime has its allocator state."""

import contextlib
import functools
import itertools
import operator
import threading
import zlib
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding

from jax_ext import _native
from jax_ext._dispatch import topology
from jax_ext._kernel import donation
from jax_ext._memory import rendezvous, views
from jax_ext._memory.views import Bytes, Device

_REGISTER_TARGET = "jax_ext_register_segment"
jax.ffi.register_ffi_target(_REGISTER_TARGET, _native.REGISTER_SEGMENT, platform="CUDA")

_numbers = itertools.count()


class Heap:
    """Holds no memory, so it can outlive the runtimes that do."""

    def __init__(self, devices: Sequence[Device]) -> None:
        donation.process_has_symmetric_arrays = True
        self.local_devices = [d for d in devices if d.process_index == jax.process_index()]
        self._ordinals = [views.ordinal(device) for device in self.local_devices]
        self._number, self._lock = next(_numbers), threading.RLock()
        self._mesh = Mesh(np.array(devices), "devices", axis_types=(AxisType.Auto,))
        self._all_gather = rendezvous.connect(self._mesh)
        self._has_windows = (
            len(devices) > 1
            and self._ordinals[0] != _native.HOST
            and topology.expects_device_api(np.arange(len(devices))[None], self._mesh)
        )
        if self._has_windows:
            # NCCL cannot tell all ranks that it has no room, so it takes its memory before we do.
            self._register([jax.device_put(np.zeros(1, np.uint8), d) for d in self.local_devices])

    def allocate(self, size: int, request: str, sources: Sequence[int] | None) -> list[Bytes]:
        """Collective. A block on each local device.

        Args:
          size: The bytes of one.
          request: Must be equal in all processes.
          sources: For each block, the address of its content, or 0 for zeros.
        """
        with self._lock:
            owner, addresses, grew = _native.allocate_symmetric(
                self._number, self._ordinals, size, zlib.crc32(request.encode()), self._all_gather
            )
            blocks = [Bytes(owner, address) for address in addresses]
            if grew and self._has_windows:
                places = zip(blocks, self.local_devices, strict=True)
                self._register([views.in_jax(x, (1,), np.dtype(np.uint8), d) for x, d in places])
            if sources is not None:
                try:
                    for place in zip(self._ordinals, addresses, sources, strict=True):
                        _native.fill(*place, size)
                except RuntimeError:
                    self.report_failure()
                    raise
                # No rank may write to a peer's block before that is filled.
                _native.rendezvous_over_heap(self._number, self._ordinals, True, self._all_gather)
        return blocks

    def report_failure(self) -> None:
        """Collective. Makes the other processes' calls fail too, so that all stay in step."""
        with self._lock, contextlib.suppress(ValueError):
            _native.rendezvous_over_heap(self._number, self._ordinals, False, self._all_gather)

    def _register(self, first_bytes: list[jax.Array]) -> None:
        """Makes a window of the segment, if any. XLA lends its communicator only to a program."""
        split = NamedSharding(self._mesh, P("devices"))
        with jax.set_mesh(self._mesh):
            array = jax.make_array_from_single_device_arrays((self._mesh.size,), split, first_bytes)
            self._registration(array).block_until_ready()

    @functools.cached_property
    def _registration(self) -> Callable[[jax.Array], jax.Array]:
        group = np.arange(self._mesh.size, dtype=np.int64)

        def register(x: jax.Array) -> jax.Array:
            return jax.ffi.ffi_call(_REGISTER_TARGET, x)(x, group=group)

        spec = P("devices")
        return jax.jit(
            jax.shard_map(register, mesh=self._mesh, in_specs=spec, out_specs=spec, check_vma=False)
        )


@functools.cache
def heap_for(sharding: Sharding) -> Heap:
    """A kernel's communicator follows the mesh's order of devices, so a heap does too."""
    if isinstance(sharding, NamedSharding):
        assert isinstance(sharding.mesh, Mesh)
        return _heap_on(*sharding.mesh.devices.flat)
    return _heap_on(*sorted(sharding.device_set, key=operator.attrgetter("id")))


@functools.cache
def _heap_on(*devices: Device) -> Heap:
    return Heap(devices)
