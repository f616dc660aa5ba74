"""What a kernel's PTX says of how it uses its tensor maps and its peers."""

import collections
import re
from collections.abc import Iterator
from dataclasses import replace

from jax_ext._compiler.binary import Binary, TensorCopy

_FUNCTION = re.compile(r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\s*(?:\(([^)]*)\))?[^;{]*\{")
_NAME = re.compile(r"(?<![\w.$%])[%A-Za-z_$][\w$]*")
_INSTRUCTION = re.compile(r"\s*(?:[\w$]+:\s+)*(?:@!?\S+\s+)?([a-z][\w.:]*)\s(.*)", re.DOTALL)
_CARRY_AN_ADDRESS = ("mov", "cvta", "add", "sub", "mad", "selp", "or", "ld.param")
_MEMORY = ("", "memory")

type _Value = tuple[str, str]  # A function, and its register or parameter.


def described(binary: Binary, ptx: str) -> Binary:
    functions = _functions(re.sub(r"//.*", "", ptx))
    flows: dict[_Value, set[_Value]] = collections.defaultdict(set)
    copies: dict[_Value, set[TensorCopy]] = collections.defaultdict(set)
    opcodes, pending, reached = set(), [binary.symbol], {binary.symbol}
    while pending:
        function, outgoing = pending.pop(), {}
        for opcode, operands in _instructions(functions[function][1]):
            opcodes.add(opcode)
            values = [(function, name) for name in _NAME.findall(operands)]
            if mode := re.search(r"\.bulk\.(?:prefetch\.)?tensor\b.*?\.(\d)d", opcode):
                for name in re.findall(r"\[\s*([%\w$]+)\s*,", operands):
                    copies[function, name].add(TensorCopy("im2col" in opcode, int(mode[1])))
            elif opcode.startswith("st.param"):
                outgoing[values[0]] = values[-1]
            elif opcode.startswith("call"):
                for at, (_, callee) in enumerate(values):
                    pending += [callee] * (callee in functions and callee not in reached)
                    reached.add(callee)
                    names = functions.get(callee, [()])[0]
                    for argument, name in zip(values[at + 1 :], names, strict=False):
                        flows[outgoing.get(argument, argument)].add((callee, name))
            elif opcode.startswith(_CARRY_AN_ADDRESS):
                for source in values[1:]:
                    flows[source].add(values[0])
            elif opcode.endswith("64") and opcode.startswith("st."):
                for source in values[1:]:
                    flows[source].add(_MEMORY)
            elif opcode.endswith("64") and opcode.startswith("ld."):
                flows[_MEMORY].update(values[:-1])

    def copies_through(name: str) -> tuple[TensorCopy, ...]:
        seen = new = {(binary.symbol, name)}
        while new := {later for value in new for later in flows.get(value, ())} - seen:
            seen = seen | new
        return tuple(sorted({copy for value in seen for copy in copies.get(value, ())}))

    pairs = zip(binary.parameters, functions[binary.symbol][0], strict=True)
    return replace(
        binary,
        parameters=tuple(kind._replace(copies=copies_through(name)) for kind, name in pairs),
        # Shared::multimem leaves a comment, since plain stores can use its address too.
        uses_multimem=any(opcode.startswith("multimem") for opcode in opcodes)
        or "// jax_ext multimem" in ptx,
        uses_system_atomics=any(re.match(r"(atom|red)\.(.*\.)?sys\b", op) for op in opcodes),
    )


def _functions(ptx: str) -> dict[str, tuple[list[str], str]]:
    """The names of each one's parameters, and the text up to the next."""
    _, *parts = _FUNCTION.split(ptx)
    return {
        name: (
            [_NAME.findall(part)[-1] for part in (listed or "").split(",") if part.strip()],
            body,
        )
        for name, listed, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    }


def _instructions(body: str) -> Iterator[tuple[str, str]]:
    body = re.sub(r"^\s*\.loc\b.*|[{}]", " ", body, flags=re.MULTILINE)
    return ((found[1], found[2]) for part in body.split(";") if (found := _INSTRUCTION.match(part)))
