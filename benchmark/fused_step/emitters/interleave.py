"""For a CPU: mix independent chains of arithmetic, so that it need not wait for one result to start the next."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from fused_step.memory import Memory
from fused_step.scalars import Scalar
from fused_step.schedule import Put, Repeat, Statement, operands

ISSUED = 2  # statements that start in a cycle
# In cycles; the others take 1. So does a product, which mostly becomes one instruction with the sum that follows it.
LATENCIES = {"add": 4, "sub": 4, "div": 11, "sqrt": 15, "atan2": 40, "sin": 30, "cos": 30}
LOOKAHEAD = 2000  # statements


def interleaved(statements: Sequence[Statement]) -> list[Statement]:
    result: list[Statement] = []
    run: list[Scalar | Put] = []
    for statement in statements:
        if isinstance(statement, Scalar | Put):
            run.append(statement)
            continue
        if isinstance(statement, Repeat):
            statement.body = interleaved(statement.body)
        result += [*reordered(run), statement]
        run = []
    return result + reordered(run)


def dependents(run: Sequence[Scalar | Put]) -> list[list[int]]:
    """For each statement, those that must come later. Reads and writes of one memory keep their order."""
    later: list[list[int]] = [[] for _ in run]
    numbers = {statement: number for number, statement in enumerate(run)}
    last_write: dict[Memory, int] = {}
    reads: dict[Memory, list[int]] = defaultdict(list)
    for number, statement in enumerate(run):
        earlier = [numbers[x] for x in operands(statement) if x in numbers]
        if isinstance(statement, Put):
            earlier += reads.pop(statement.memory, [])
            earlier += [last_write[statement.memory]] if statement.memory in last_write else []
            last_write[statement.memory] = number
        elif statement.op == "fetch":
            earlier += [last_write[statement.data]] if statement.data in last_write else []
            reads[statement.data].append(number)
        for other in earlier:
            later[other].append(number)
    return later


def reordered(run: Sequence[Scalar | Put]) -> list[Statement]:
    """List scheduling: each cycle takes the earliest statements whose operands are ready."""
    later = dependents(run)
    missing = [0] * len(run)
    for numbers in later:
        for number in numbers:
            missing[number] += 1
    ready_at = [0] * len(run)
    ready = [number for number, count in enumerate(missing) if not count]
    pending: dict[int, list[int]] = defaultdict(list)  # by the cycle in which they become ready
    done: dict[int, None] = {}
    oldest = 0
    cycle = 0
    while len(done) < len(run):
        for number in pending.pop(cycle, []):
            heapq.heappush(ready, number)
        for _ in range(ISSUED):
            if not ready or ready[0] > oldest + LOOKAHEAD:
                break
            number = heapq.heappop(ready)
            done[number] = None
            for other in later[number]:
                ready_at[other] = max(ready_at[other], cycle + LATENCIES.get(getattr(run[number], "op", ""), 1))
                missing[other] -= 1
                if not missing[other]:
                    pending[ready_at[other]].append(other)
        while oldest in done:
            oldest += 1
        cycle += 1
    return [run[number] for number in done]
