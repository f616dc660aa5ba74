"""The operands of `moe.experts`, and the layouts that its weights may have."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_ext._gemm.epilogue.program import Program

# By name. Of the arguments: x, ids, weights, w_gate, w_up, w_down, b_gate, b_up and b_down. Also
# the pre-activations, gate and up, and the result y or its cotangent.
type Arrays = dict[str, jax.Array]
KEPT = ("gate", "up")


class Room(NamedTuple):
    """A bound on the choices that have an expert. The pre-activations then lie by sorted row."""

    rows: int
    likely: int  # Tiles are chosen for so many.
    has_gaps: bool  # A token without an expert may get no row of the result, or of its gradient.


class Layout(NamedTuple):
    """Fused weights and biases are w_gate and b_gate alone, with a dimension p of side 2."""

    fusion: Literal["separate", "concatenated", "interleaved"]
    transposed: bool
    room: Room | None = None

    def letters(self, name: str) -> str:
        """Tokens are t, of any rank. Choices are c, rows r, experts g, hidden h and the width n."""
        n = {"separate": "n", "concatenated": "pn", "interleaved": "np"}[self.fusion]
        inwards, outwards = (f"g{n}h", "ghn") if self.transposed else (f"gh{n}", "gnh")
        return {
            **dict.fromkeys(["x", "y"], "th"),
            **dict.fromkeys(["ids", "weights"], "tc"),
            **dict.fromkeys(KEPT, "rn" if self.room else "tcn"),
            **dict.fromkeys(["w_gate", "w_up"], inwards),
            **dict.fromkeys(["b_gate", "b_up"], f"g{n}"),
            "w_down": outwards,
            "b_down": "gh",
        }[name]

    def sides(self, arrays: Mapping[str, Any]) -> dict[str, int]:
        """Of all but the tokens."""
        down = dict(zip(self.letters("w_down"), arrays["w_down"].shape, strict=True))
        return {**down, "c": arrays["ids"].shape[-1], "p": 2}

    def rows(self, ids: Any) -> Room:
        return self.room or Room(ids.size, ids.size, has_gaps=False)

    def pair(self, arrays: Arrays, kind: str) -> Sequence[jax.Array]:
        """The gate's and up's weights (w) or biases (b)."""
        if self.fusion == "separate":
            return arrays[f"{kind}_gate"], arrays[f"{kind}_up"]
        return jnp.unstack(arrays[f"{kind}_gate"], axis=self.letters(f"{kind}_gate").index("p"))

    def unpaired(self, pair: Sequence[jax.Array], kind: str) -> Arrays:
        if self.fusion == "separate":
            return {f"{kind}_gate": pair[0], f"{kind}_up": pair[1]}
        return {f"{kind}_gate": jnp.stack(pair, self.letters(f"{kind}_gate").index("p"))}


class ExpertsParams(NamedTuple):
    layout: Layout
    activation: Program
    derivative: Program  # It also takes a cotangent, and also gives those of the gate and up.
    precision: str | None  # For the `lax` route.
    operands: tuple[str, ...]
    results: tuple[str, ...]  # In the backward pass, those whose gradients they are.
    clears: bool = False  # Or else the pre-activations of a choice of no expert stay unwritten.
    specs: tuple[PartitionSpec | None, ...] = ()  # Of the gradients, on an Explicit mesh.

    @property
    def is_backward(self) -> bool:
        return "y" in self.operands
