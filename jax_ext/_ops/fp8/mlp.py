"""`gated_mlp` and `moe.experts` in fp8."""

from collections.abc import Callable
from typing import Any, Literal

import jax

from jax_ext._base.numerics import default_precision
from jax_ext._dispatch.residuals import named
from jax_ext._dispatch.sharding.explicit import sharding_of
from jax_ext._gemm.groups import RowGroups
from jax_ext._ops.fp8 import weights as forms
from jax_ext._ops.fp8.fields import Field
from jax_ext._ops.fp8.formats import E4M3
from jax_ext._ops.fp8.layer import Layer, apply
from jax_ext._ops.fp8.passes import Options
from jax_ext._ops.fp8.rules import Lettered, bind, experts_p, gate_p, mlp_gradients_p, product_p
from jax_ext._ops.moe.activation import programs
from jax_ext._ops.moe.layer import KEPT

type Fp8 = bool | Literal["power_of_two"]


def is_wanted(operation: str, fp8: object, *weights: object) -> bool:
    if not isinstance(fp8, bool | str) or fp8 not in (False, True, "power_of_two"):
        raise ValueError(f'{operation}\'s fp8 is {fp8!r}; pass False, True or "power_of_two"')
    return bool(fp8) or any(map(forms.is_quantized, weights))


def options_now(activation: Any, fp8: Fp8) -> Options:
    """JAX may trace a layer again later, when a closure or the default precision has changed."""
    return Options(fp8 == "power_of_two", default_precision(), programs(activation))


class Mlp:
    """Checks the tokens and the weights of a call, by those of its bfloat16 `namesake`.

    `letters` are the weights' as arrays. Those of a fused w_gate have a p.
    """

    def __init__(
        self,
        operation: str,
        namesake: Callable[..., jax.Array],
        x: Any,
        weights: dict[str, Any],
        letters: dict[str, str],
    ) -> None:
        self._operation, self._tokens = operation, forms.checked_tokens(operation, x)
        self.x = self._tokens.master
        is_transposed = letters["w_down"][-1] == "n"
        given = {
            name: forms.checked_weights(operation, name, w, not is_transposed)
            for name, w in weights.items()
            if w is not None or name != "w_up"
        }
        self._result = forms.result_type(namesake, self.x, given)
        self._weights = {name: (letters[name], w) for name, w in given.items()}
        self.sides = dict(zip(letters["w_down"], given["w_down"].shape, strict=True))
        if "w_up" not in given:
            self._weights |= forms.halves(
                operation, given["w_gate"], letters["w_gate"], self.sides["n"]
            )

    def run(self, options: Options, groups: RowGroups = (), routed: Any = None) -> Any:
        """Experts have the further operands that are `routed`."""
        tokens = "m" if groups else "t"
        layer = Layer(
            self._operation,
            _experts if routed else _gated_mlp,
            mlp_gradients_p,
            Field("y", tokens + ("k" if routed else "o"), self._result.dtype),
            sharding_of(self._result),
            options,
        )
        x = self._tokens if self._tokens.is_quantized else self.x
        return apply(layer, {"x": (f"{tokens}k", x), **(routed or {}), **self._weights}, groups)


def _kept(name: str, found: dict[str, Any], letters: str) -> Lettered:
    return {x: (letters, named(f"jax_ext.{name}.factors", found[x])) for x in KEPT if x in found}


def _gated_mlp(layer: Layer, operands: Lettered, groups: RowGroups, keeps: bool) -> Any:
    letters = f"{operands['x'][0][0]}n"
    results = [Field(name, letters, E4M3) for name in ["hidden", *KEPT * keeps]]
    inward = {name: x for name, x in operands.items() if name != "w_down"}
    found = bind(gate_p, inward, groups, results, layer.options)
    down = {"x": (letters, found["hidden"]), "w": operands["w_down"]}
    y = bind(product_p, down, groups, [layer.result], Options(*layer.options[:2]), layer.sharding)
    return y["y"], _kept("gated_matmul", found, letters)


def _experts(layer: Layer, operands: Lettered, _: RowGroups, keeps: bool) -> Any:
    result = layer.result._replace(spec=layer.sharding.spec if layer.sharding else None)
    letters = "rn" if layer.options.room else "tcn"
    kept = [Field(name, letters, E4M3) for name in KEPT * keeps]
    found = bind(experts_p, operands, (), [result, *kept], layer.options)
    return found["y"], _kept("moe.experts", found, letters)
