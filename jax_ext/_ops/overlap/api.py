"""`start`, and the collectives' forms that return a `Future`."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_ext._base import compat
from jax_ext._ops.collectives import exchange, reduce
from jax_ext._ops.overlap.dataflow import STARTED
from jax_ext._ops.overlap.lowering import lower_with_overlap

compat.around_equations(lower_with_overlap)


@jax.tree_util.register_pytree_node_class
class Future[T]:
    """The result of a call that may still be running.

    It is a pytree, so it can be a loop's carry. The call then ends with its iteration.
    """

    def __init__(self, result: T) -> None:
        self._result = result

    def done(self) -> T:
        """The result. The program waits for it where it first uses it."""
        return self._result

    def __repr__(self) -> str:
        return f"Future({self._result!r})"

    def tree_flatten(self) -> tuple[tuple[T], None]:
        return (self._result,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[T]) -> "Future[T]":
        return cls(*children)


def start[**P, T](function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Calls `function`, whose kernels then run beside the work that follows in the program.

    Args:
      function: A collective, a `jax_ext.kernel`, or a function that calls those. Whatever else it
        does stays on the program's own stream.
      *args: Its arguments.
      **kwargs: Its keyword arguments.
    """
    if not callable(function):
        raise TypeError(f"start's function is {function!r}; write start(f, x), not start(f(x))")
    # A scope survives every transformation, so the calls of a backward pass are started too.
    with jax.named_scope(STARTED):
        return Future(function(*args, **kwargs))


def started[**P](collective: Callable[P, Any]) -> Callable[P, Future[Any]]:
    @functools.wraps(collective, assigned=())
    def call(*args: P.args, **kwargs: P.kwargs) -> Future[Any]:
        return start(collective, *args, **kwargs)

    call.__name__ = call.__qualname__ = f"{collective.__name__}_start"
    call.__doc__ = f"Starts `{collective.__name__}` with these arguments, and returns a `Future`."
    return call


psum_start = started(reduce.psum)
pmean_start = started(reduce.pmean)
pmax_start = started(reduce.pmax)
pmin_start = started(reduce.pmin)
all_gather_start = started(exchange.all_gather)
psum_scatter_start = started(exchange.psum_scatter)
all_to_all_start = started(exchange.all_to_all)
ppermute_start = started(exchange.ppermute)
