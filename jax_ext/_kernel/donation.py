"""Makes each donated symmetric array come back in its own memory.

JAX pairs donated arguments with results by their order. Where that is not how the arrays pass
through the program, XLA copies them into each other's place, under the writes of their peers.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

_PAIRED, _DONATED = "tf.aliasing_output", "jax.buffer_donor"
_SHARDINGS = "sdy.sharding", "mhlo.sharding"  # A result without one may take any.
_DEFAULTS = {"mhlo.memory_kind": '"device"', "mhlo.layout_mode": '"default"'}
# They only rename their operand, if they keep its number of elements.
_VIEWS = (
    "stablehlo.reshape",
    "stablehlo.broadcast_in_dim",
    "stablehlo.slice",
    "stablehlo.dynamic_slice",
    "sdy.sharding_constraint",
)
_IN_HEAP = "a kernel takes it as a symmetric array"

type _Pairs = dict[int, int]  # From an argument to its result.


# Once set, any donated array may be symmetric. Until then other programs are left alone.
process_has_symmetric_arrays = False


def pairs_to_change(module: Any) -> _Pairs:
    tracer = _Tracer(module)
    main = tracer.functions["main"]
    arguments, results = _attributes(main, "arg_attrs"), _attributes(main, "res_attrs")
    block = main.regions[0].blocks[0]
    donated = {
        value: at
        for at, (value, marks) in enumerate(zip(block.arguments, arguments, strict=True))
        if _PAIRED in marks or _DONATED in marks
    }
    pairs: _Pairs = {}
    for result, value in enumerate(_returned(block) if donated else ()):
        sources = tracer.sources(value)
        found = sorted(donated[source] for source in sources if source in donated)
        if len(found) > 1 and _IN_HEAP in sources:
            raise ValueError(
                f"result {result} may be any of the donated symmetric arrays {found}, so XLA would "
                "move them into each other's memory; keep each in its place in loops and branches"
            )
        if len(found) == 1 and (_IN_HEAP in sources or process_has_symmetric_arrays):
            (at,) = found
            if value.type == block.arguments[at].type and _fits(arguments[at], results[result]):
                pairs.setdefault(at, result)
    is_settled = all(int(arguments[at].get(_PAIRED, -1)) == result for at, result in pairs.items())
    return {} if is_settled else pairs


def _fits(argument: dict[str, Any], result: dict[str, Any]) -> bool:
    defaults = {name: argument.get(name) for name in _SHARDINGS if name not in result} | _DEFAULTS
    return all(
        str(argument.get(name, defaults.get(name))) == str(result.get(name, defaults.get(name)))
        for name in (*_SHARDINGS, *_DEFAULTS)
    )


def pair(module: Any, pairs: _Pairs) -> None:
    main = ir.SymbolTable(module.operation)["main"]
    arguments, results = _attributes(main, "arg_attrs"), _attributes(main, "res_attrs")
    for at, marks in enumerate(arguments):
        if at in pairs:
            marks.pop(_DONATED, None)
            marks[_PAIRED] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), pairs[at])
            results[pairs[at]] |= {name: marks[name] for name in _SHARDINGS if name in marks}
        elif int(marks.get(_PAIRED, -1)) in pairs.values():
            del marks[_PAIRED]
            marks[_DONATED] = ir.BoolAttr.get(True)
    for name, each in [("arg_attrs", arguments), ("res_attrs", results)]:
        main.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get(marks) for marks in each])


def _attributes(function: Any, name: str) -> list[dict[str, Any]]:
    if name not in function.attributes:
        return [
            {} for _ in (function.type.inputs if name == "arg_attrs" else function.type.results)
        ]
    return [{entry.name: entry.attr for entry in marks} for marks in function.attributes[name]]


def _returned(block: Any) -> list[Any]:
    return list(block.operations[len(block.operations) - 1].operands)


class _Tracer:
    """Follows a value back through everything that leaves it in one buffer."""

    def __init__(self, module: Any) -> None:
        self.functions = ir.SymbolTable(module.operation)
        self._returned = functools.cache(_returned)
        self._through = functools.cache(self._through_block)

    def sources(self, value: Any) -> set[Any]:
        """The arguments of enclosing blocks that it may be, and _IN_HEAP if that holds."""
        found, seen, pending = set(), set(), [value]
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if value is _IN_HEAP or isinstance(value.owner, ir.Block):
                found.add(value)
            else:
                pending += self._before(value.owner.operation, ir.OpResult(value).result_number)
        return found

    def _before(self, op: Any, at: int) -> Sequence[Any]:
        match op.name:
            case name if name in _VIEWS:
                sizes = {math.prod(value.type.shape) for value in (op.operands[0], op.results[0])}
                return [op.operands[0]] * (len(sizes) == 1)
            case "stablehlo.optimization_barrier":
                return [op.operands[at]]
            case "stablehlo.custom_call":
                return _updated_by(op, at)
            case "stablehlo.case" | "stablehlo.if":
                return [self._returned(region.blocks[0])[at] for region in op.regions]
            case "func.call":
                body = self.functions[op.attributes["callee"].value].regions[0].blocks[0]
                return [op.operands[x] if type(x) is int else x for x in self._through(body, at)]
            case "sdy.manual_computation":
                inside = self._through(op.regions[0].blocks[0], at)
                return [op.operands[x] if type(x) is int else x for x in inside]
            case "stablehlo.while":
                # What a later round starts with is another of the loop's results.
                inside = self._through(op.regions[1].blocks[0], at)
                return [op.operands[at], *(op.results[x] if type(x) is int else x for x in inside)]
        return []

    def _through_block(self, block: Any, at: int) -> list[Any]:
        """The sources of what a block returns. Its own arguments are given by their positions."""
        return [
            ir.BlockArgument(x).arg_number if x is not _IN_HEAP and x.owner == block else x
            for x in self.sources(self._returned(block)[at])
        ]


def _updated_by(call: Any, result: int) -> list[Any]:
    attributes = {name: call.attributes[name] for name in call.attributes}
    for alias in map(stablehlo.OutputOperandAlias, attributes.get("output_operand_aliases", ())):
        if (alias.output_tuple_indices or [0]) == [result]:
            config = attributes.get("mhlo.backend_config", {})
            is_ours = attributes["call_target_name"].value.startswith("jax_ext_")
            symmetric = config["symmetric"] if is_ours and "symmetric" in config else ()
            in_heap = len(call.operands) + result in list(symmetric)
            return [call.operands[alias.operand_index], *[_IN_HEAP] * in_heap]
    return []
