"""Every difference between the JAX versions that we support, and all use of its private parts."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax.version
import jaxlib.version
from jax._src import ad_checkpoint, array, compiler, core, distributed, xla_bridge
from jax._src.export import _export
from jax._src.interpreters import mlir
from jax._src.sharding_impls import UnspecifiedValue
from jax.extend import source_info_util
from jax.interpreters import ad, partial_eval
from jaxlib import _jax, xla_client

HloSharding: Any = xla_client.HloSharding
OpSharding: Any = xla_client.OpSharding

# XLA's number for the memory that peers can map.
COLLECTIVE_MEMORY_SPACE = 7 if jaxlib.version.__version_info__ >= (0, 12) else 1

# Whether lax.all_gather takes any `to` for "varying" where check_vma is off.
ALL_GATHER_TO_NEEDS_CHECK_VMA = jax.version.__version_info__ >= (0, 12)


def from_dlpack_capsule(capsule: Any, device: Any, device_type: int) -> Any:
    """Never copies. `jax.dlpack.from_dlpack` makes this call, but takes several times as long."""
    return _jax.dlpack_managed_tensor_to_buffer(capsule, device, None, False, device_type)


def key_value_store() -> Any:
    """The coordinator's, under jax.distributed."""
    return distributed.global_state.client


def process_id() -> int | None:
    """Under jax.distributed. Unlike `jax.process_index`, it leaves the back ends alone."""
    return distributed.global_state.process_id if key_value_store() else None


def declare_stable(target: str) -> None:
    """Lets `jax.export` store a custom call without being told to."""
    _export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.add(target)


def around_lowering(scope: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Has JAX fill each module within `scope(module)`. A JAX that works otherwise never does."""
    if not (lower := getattr(mlir, "lower_jaxpr_to_fun", None)):
        return

    @functools.wraps(lower)
    def in_scope(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("main_function"):
            return lower(ctx, *args, **kwargs)
        with scope(ctx.module):
            return lower(ctx, *args, **kwargs)

    mlir.lower_jaxpr_to_fun = in_scope
    source_info_util.register_exclusion(__file__)  # Or every module would cite this file.


class Equations:
    """JAX's lowering of one function's equations, for any lists of them in turn."""

    def __init__(
        self, lower: Any, module_context: Any, name_stack: Any, tokens: Any, **rest: Any
    ) -> None:
        self._lower, self._name_stack, self._rest = lower, name_stack, rest
        self.module_context, self.tokens = module_context, tokens

    def lower(self, jaxpr: Any, values: Sequence[Any], cache: Hashable = None) -> Sequence[Any]:
        """JAX lowers equal equations once. Here it does so once for each `cache`."""
        context = self.module_context
        if cache:
            own = context.lowering_cache.setdefault(("jax_ext", cache), ({}, {}))
            context = context.replace(lowering_cache=own[0], cached_primitive_lowerings=own[1])
        results, self.tokens = self._lower(
            context, jaxpr, self._name_stack, self.tokens, (), *values, **self._rest
        )
        return results


def around_equations(instead: Callable[[Equations, Any, Sequence[Any]], Any]) -> None:
    """Offers `instead` each function that JAX lowers, with its constants and its arguments."""
    lower = mlir.jaxpr_subcomp

    @functools.wraps(lower)
    def offered(
        ctx: Any, jaxpr: Any, names: Any, tokens: Any, constants: Any, *args: Any, **rest: Any
    ) -> Any:
        equations = Equations(lower, ctx, names, tokens, **rest)
        if (results := instead(equations, jaxpr, [*constants, *args])) is not None:
            return results, equations.tokens
        return lower(ctx, jaxpr, names, tokens, constants, *args, **rest)

    mlir.jaxpr_subcomp = offered  # type: ignore[assignment]


def trace_like(equation: Any, function: Callable[[Sequence[Any]], Sequence[Any]]) -> Any:
    """The jaxpr of `function` on the equation's operands, in the context in which that was made."""
    with equation.ctx.manager:
        return jax.make_jaxpr(function)([x.aval for x in equation.invars]).jaxpr


def has_effects(equation: Any) -> bool:
    """Other than using a mesh's axis."""
    return any(not isinstance(x, core.NamedAxisEffect) for x in equation.effects)


def is_plain(equation: Any) -> bool:
    """Whether it has no effect, and nobody has said where or how it is to run."""
    params, context = equation.params, equation.ctx
    shardings = [*params.get("in_shardings", ()), *params.get("out_shardings", ())]
    layouts = [*params.get("in_layouts", ()), *params.get("out_layouts", ())]
    is_free = all(isinstance(x, UnspecifiedValue) for x in shardings) and not any(layouts)
    is_placed = getattr(context, "compute_type", None)  # JAX 0.12 marks only the call around it.
    return is_free and not (has_effects(equation) or is_placed or context.xla_metadata)


def before_compiling(prepare: Callable[[Any, Mapping[str, object]], Any]) -> None:
    """Has JAX compile `prepare(module, compiler_options)` in place of each module."""
    compile_module = compiler.compile_or_get_cached
    signature = inspect.signature(compile_module)

    @functools.wraps(compile_module)
    def prepared(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        options = dict(call.arguments["compile_options"].env_option_overrides)
        call.arguments["computation"] = prepare(call.arguments["computation"], options)
        return compile_module(*call.args, **call.kwargs)

    compiler.compile_or_get_cached = prepared


def rewrite_runtime_errors(rewrite: Callable[[str], str]) -> None:
    """Passes the message of every JaxRuntimeError through `rewrite`."""
    error: Any = _jax.JaxRuntimeError
    initialize = error.__init__

    def rewriting(self: Any, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[0], str):
            args = rewrite(args[0]), *args[1:]
        initialize(self, *args, **kwargs)

    error.__init__ = rewriting


def before_reading_on_host(choose: Callable[[Any], Any]) -> None:
    """Makes `np.asarray(x)` and its kin read `choose(x)`. JAX keeps what it has read of each."""
    kind: Any = array.ArrayImpl
    read = kind._value.fget
    kind._value = property(lambda self: read(choose(self)))


def make_names_transposable() -> None:
    """JAX cannot transpose `checkpoint_name`, which follows our linear operations too."""
    ad.primitive_transposes.setdefault(
        ad_checkpoint.name_p, lambda cotangent, *_, **__: [cotangent]
    )


def expand_unreduced(primitive: Any, expand: Callable[..., Any]) -> None:
    """JAX 0.12 replaces unreduced arrays before lowering, and so all primitives that make one."""
    if jax.version.__version_info__ >= (0, 12):
        primitive.is_high = lambda *_, sharding, **__: bool(sharding and sharding.spec.unreduced)
        primitive.to_lojax = expand


def on_unused_results(primitive: Any, prune: Callable[[list[bool], Any], Any]) -> None:
    """A rule for dead code, of the results' use and the equation. JAX 0.12 passes more between."""
    partial_eval.dce_rules[primitive] = lambda is_used, *rest: prune(is_used, rest[-1])


def register_partitioner(target: str, partition: Callable[..., Any]) -> None:
    """Has XLA call `partition` for a custom call, on every back end. It starts none."""
    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        target,
        # Only GSPMD, which Shardy has replaced, propagates shardings through these two.
        prop_user_sharding=lambda sharding, *_: sharding,
        infer_sharding_from_operands=lambda *_: None,
        partition=partition,
    )
    register()
    xla_bridge.register_plugin_callbacks(register)
