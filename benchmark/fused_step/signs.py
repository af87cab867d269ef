"""Which operations must keep the sign of a zero.

Folding `0 * x` and `x + 0` saves a third of a robot's arithmetic, but may turn 0.0 into -0.0, and `1 / x` or `atan2`
makes that a wrong result. So the folds are off in every operation from which a zero can reach one that shows its sign.
"""

import math
from collections.abc import Iterable

from fused_step.operations import Block, Operation, Value, all_operations

# The operands whose sign an operation shows.
SHOWN = {
    "div": [1],
    "pow": [0],
    "rsqrt": [0],
    "atan2": [0, 1],
    "bitcast_convert_type": [0],
    "lt_to": [0, 1],
    "le_to": [0, 1],
    "triangular_solve": [0],
}
EVEN = {"abs", "cos", "cosh", "exp", "log", "acos", "erfc"}  # which give one result for both zeros, and never -0.0
FACTORISATIONS = {"cholesky", "lu", "triangular_solve"}  # whose zeros differ from one LAPACK to another


def is_sum(operation: Operation) -> bool:
    """XLA starts one from 0.0, so that it is never -0.0. A single term is no sum."""
    if operation.name == "dot_general":
        summed = operation.params["dimension_numbers"][0][0]
        return math.prod(operation.operands[0].shape[axis] for axis in summed) > 1
    if operation.name == "cumsum":
        return operation.operands[0].shape[operation.params["axis"]] > 1
    return operation.name in ("reduce_sum", "conv_general_dilated")


class Signs:
    def __init__(self, operations: Iterable[Operation]):
        self.never_minus: set[Value] = set()
        for operation in operations:
            if self.gives_no_minus_zero(operation):
                self.never_minus.update(operation.results)

    def is_never_minus(self, value: Value) -> bool:
        """Whether no cell of it can be -0.0."""
        if value.number is not None:
            return value.number != 0 or math.copysign(1, value.number) > 0
        return value in self.never_minus or value.dtype.kind != "f"

    def gives_no_minus_zero(self, operation: Operation) -> bool:
        operands = operation.operands
        match operation.name:
            case "add":
                return any(map(self.is_never_minus, operands))
            case "sub" | "sqrt" | "broadcast_in_dim" | "reshape" | "squeeze" | "slice":
                return self.is_never_minus(operands[0])
            case "convert_element_type":
                return operands[0].dtype.kind != "f"
            case "select_n" | "concatenate":
                return all(map(self.is_never_minus, operands))
        return self.ignores_signs(operation)

    def ignores_signs(self, operation: Operation) -> bool:
        operands = operation.operands
        if operation.name == "max":
            return any(value.number is not None and value.number > 0 for value in operands)
        is_square = operation.name == "mul" and operands[0] is operands[1]
        return is_square or operation.name in EVEN or is_sum(operation)

    def deciding(self, operation: Operation) -> list[Value]:
        """The operands on whose zeros the sign of its result depends."""
        operands = operation.operands
        if self.ignores_signs(operation) or operation.name in FACTORISATIONS:
            return []
        if operation.name in ("add", "sub"):
            for value in operands if operation.name == "add" else operands[:1]:
                if self.is_never_minus(value):
                    return [value]
        return operands


def mark_signs(block: Block, shown: Iterable[Value]) -> None:
    """Set `signed` on the values and operations that need it. What happens to the `shown` ones is not known."""
    operations = list(all_operations(block))
    signs = Signs(operations)
    waiting = list(shown)
    for operation in operations:
        waiting += [operation.operands[number] for number in SHOWN.get(operation.name, [])]
        operation.signed = operation.name in ("pow", "rsqrt", "atan2")
    while waiting:
        value = waiting.pop()
        if value.signed or value.dtype.kind != "f":
            continue
        value.signed = True
        waiting += value.sources
        if value.maker:
            value.maker.signed = value.maker.name not in FACTORISATIONS
            waiting += signs.deciding(value.maker)
