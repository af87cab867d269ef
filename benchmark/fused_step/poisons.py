"""Join each poison that is really used from as few others as can be found. scalars.py says what a poison is.

Arithmetic joins the poisons of its operands as it goes, which would double a robot's work. But few of them are ever
added to a value, and those have most of their sources in common.
"""

from collections.abc import Iterable, Sequence

from fused_step.scalars import GRAPH, Scalar, either_poison

LOOK_BACK = 200  # poisons of about the same size, among which one is looked for to start from


def is_joint(x: Scalar) -> bool:
    return x.op == "add" and x in GRAPH.sources


def size(poison: Scalar) -> int:
    return GRAPH.sources[poison].bit_count()


class Joiner:
    def __init__(self) -> None:
        self.done: set[Scalar] = set()
        self.opened: set[Scalar] = set()  # whose parts another poison has taken

    def parts(self, poison: Scalar, start: Scalar | None) -> list[Scalar]:
        """Poisons that together have all of its sources. One that is met a second time is worth keeping whole."""
        found = [start] if start else []
        covered = GRAPH.sources[start] if start else 0
        waiting = sorted(poison.args, key=size)
        while waiting:
            x = waiting.pop()
            missing = GRAPH.sources[x] & ~covered
            if not missing:
                continue
            if is_joint(x) and x not in self.done:
                if x not in self.opened or 2 * missing.bit_count() < size(x):
                    self.opened.add(x)
                    waiting += sorted(x.args, key=size)
                    continue
                self.rejoin(x, [])
            found.append(x)
            covered |= missing
        return found

    def rejoin(self, poison: Scalar, earlier: Sequence[Scalar]) -> None:
        if poison in self.done:
            return
        sources = GRAPH.sources[poison]
        start = next((x for x in reversed(earlier) if GRAPH.sources[x] | sources == sources), None)
        total, *rest = sorted(self.parts(poison, start), key=size, reverse=True)
        for part in rest:
            joined = either_poison(total, part)
            if is_joint(joined) and joined not in self.done:
                joined.args = (total, part)
                self.done.add(joined)
            total = joined


def rejoin_poisons(used: Iterable[Scalar]) -> None:
    """Given the operands of everything but the joining itself."""
    wanted = sorted({x for x in used if is_joint(x)}, key=lambda x: (size(x), x.number))
    joiner = Joiner()
    for number, poison in enumerate(wanted):
        joiner.rejoin(poison, wanted[max(number - LOOK_BACK, 0) : number])
