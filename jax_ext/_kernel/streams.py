"""Changes to a module for the calls that run on one of XLA's further streams."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from jax_ext._base.devices import most_blocks_beside
from jax_ext._kernel.started import target_of

ANNOTATION = "_xla_stream_annotation"
_ATTRIBUTES = "mhlo.frontend_attributes"
# Any of their blocks may wait for any block of a peer.
_FUSED = ("jax_ext_all_gather_matmul", "jax_ext_matmul_psum_scatter")


def _within(root: Any) -> list[Any]:
    found = []

    def visit(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found


def calls_to(module: Any, targets: Collection[str]) -> list[Any]:
    return [op for op in _within(module) if target_of(op) in targets]


def _is_aside(op: Any) -> bool:
    return _ATTRIBUTES in op.attributes and ANNOTATION in op.attributes[_ATTRIBUTES]


def drop_barriers_aside(module: Any) -> None:
    """XLA cannot compile an optimization barrier for another stream."""
    functions = ir.SymbolTable(module.operation)

    def called_by(call: Any) -> Iterator[Any]:
        for op in _within(functions[call.attributes["callee"].value]):
            yield from called_by(op) if op.name == "func.call" else [op]

    calls = [op for op in _within(module) if op.name == "func.call" and _is_aside(op)]
    for op in dict.fromkeys(x for call in calls for x in called_by(call)):
        if op.name == "stablehlo.optimization_barrier":
            for result, operand in zip(op.results, op.operands, strict=True):
                result.replace_all_uses_with(operand)
            op.erase()


def queue_behind_xla(module: Any, calls: Sequence[Any]) -> bool:
    """Moves the calls that need the whole GPU at once to the stream of XLA's own collectives.

    Beside one of those, each could keep the other off the GPU on another rank. True if any moved.
    """
    crowding = [call for call in calls if _needs_whole_gpu(call) and not _is_aside(call)]
    functions = ir.SymbolTable(module.operation)
    for call in crowding:
        # Without its scratch: with several results, XLA waits for the stream once for each.
        operands, results = [*call.operands], [x for x in call.results if any(x.uses)]
        types = [x.type for x in operands], [x.type for x in results]
        with call.location:
            function: Any = func.FuncOp("jax_ext_alone", types, ip=ir.InsertionPoint(module.body))
            function.sym_visibility = ir.StringAttr.get("private")
            functions.insert(function)
            name = ir.FlatSymbolRefAttr.get(function.sym_name.value)
            outer = func.CallOp(types[1], name, operands, ip=ir.InsertionPoint(call))
            outer.attributes[_ATTRIBUTES] = mlir.ir_attribute(
                {ANNOTATION: "collective", "inlineable": "false"}
            )
            for inner, result in zip(results, outer.results, strict=True):
                inner.replace_all_uses_with(result)
            block = function.add_entry_block()
            block.append(call)
            for at, argument in enumerate(block.arguments):
                call.operands[at] = argument
            func.ReturnOp(results, ip=ir.InsertionPoint(block))
    return bool(crowding)


def _needs_whole_gpu(call: Any) -> bool:
    config = call.attributes["mhlo.backend_config"]
    waits = config["symbol"].value in _FUSED or "cooperative" in config
    # XLA might copy a symmetric array on its way into a call.
    crowds = math.prod(config["grid"]) > most_blocks_beside()
    return waits and crowds and "symmetric" not in config
