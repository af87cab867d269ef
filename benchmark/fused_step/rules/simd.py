"""The rules for the target `simd`, where one row holds a batch and its networks, and loops over cells fill vectors."""

from collections.abc import Sequence
from typing import Any

from fused_step.arrays import FEW, Array, computed_once, in_memory
from fused_step.indices import Index, ravel
from fused_step.memory import Loop, Memory, Routine, loop_node
from fused_step.rules.axes import total
from fused_step.rules.products import as_matrix
from fused_step.rules.registry import RULES, Type
from fused_step.scalars import FLOAT, Scalar, counter

WIDE = 8  # columns that `gemm` needs
# Their cells take long to compute or to find, and are often read again.
KEPT = {"concatenate", "gather", "exp", "log", "log1p", "tanh", "erf_inv", "random_bits"}


def apply(name: str, out: Type, *operands: Array, **params: Any) -> Any:
    is_large = out.dtype == FLOAT and all(x.size for x in operands) and any(x.size > FEW for x in operands)
    if is_large and name == "dot_general" and (found := product(out, *operands, **params)):
        return found
    result: Any = RULES[name](out, *operands, **params)
    return result.stored() if name in KEPT and result.size > FEW else result


def in_order(x: Array) -> Scalar:
    """The read of its cells from a memory that holds them in order, which is a copy if need be."""
    cell = x.at(x.any_index())
    if cell.op == "fetch" and cell.args[0] is counter(x.size):
        return cell
    if not (x.copy and x.copy.cell(x.any_index()).op == "fetch"):  # a constant's copy is a table
        memory = Memory(FLOAT, x.size)
        x.copy = in_memory(memory, x.shape, FLOAT, loop_node(Loop(x.writes(memory))))
    x.cells.clear()  # so that it is not computed again
    return x.copy.cell(x.any_index())


class Factor:
    """One side of a product, as a matrix [terms, size]."""

    def __init__(self, x: Array, summed: Sequence[int]):
        kept = [size for axis, size in enumerate(x.shape) if axis not in summed]
        self.array = x
        self.matrix = as_matrix(x, summed, kept)
        self.terms, self.size = self.matrix.shape
        self.terms_lead = list(summed) == list(range(len(summed))) or self.size == 1
        self.terms_trail = list(summed) == list(range(len(kept), len(x.shape)))
        self.terms_lead &= list(summed) == sorted(summed)

    def by_terms(self) -> Scalar:
        return in_order(self.array if self.terms_lead else self.matrix)

    def as_it_lies(self) -> tuple[Scalar, int, int]:
        """With the strides from term to term, and within one."""
        return (in_order(self.array), 1, self.terms) if self.terms_trail else (self.by_terms(), self.size, 1)


def gemm(left: tuple[Scalar, int, int], rows: int, right: Factor) -> Array:
    memory = Memory(FLOAT, rows * right.size)
    routine = Routine("gemm", memory, (rows, right.size, right.terms, *left[1:]), (left[0], right.by_terms()))
    return in_memory(memory, (rows, right.size), FLOAT, loop_node(Loop([], routine=routine)))


def product(out: Type, x: Array, y: Array, dimension_numbers: Any, **_: Any) -> Array | None:
    summed, batch = dimension_numbers
    left, right = Factor(x, summed[0]), Factor(y, summed[1])
    if batch[0] or left.terms < 2 or not x.dtype == y.dtype == FLOAT:
        return None
    split = len(x.shape) - len(summed[0])
    place = lambda i: [ravel(i[:split], out.shape[:split]), ravel(i[split:], out.shape[split:])]
    if right.size >= WIDE:
        return gemm(left.as_it_lies(), left.size, right).view(out.shape, place)

    # A network's last layer, whose few outputs are each a sum along a row.
    columns = right.matrix.view((right.size, right.terms), lambda i: i[::-1])
    in_order(x)
    in_order(columns)

    def cell(index: Index) -> Scalar:
        row, column = place(index)
        term = lambda k: left.matrix.at([k[0], row]) * columns.at([column, k[0]])
        return total("add", [left.terms], term, index, unrolled=False)

    return computed_once(out.shape, cell)
