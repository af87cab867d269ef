"""The passes in order: a jaxpr of one row becomes a graph, statements, and then source text."""

import json
from pathlib import Path
from typing import Any

from fused_step.arrays import in_memory
from fused_step.cache import cached, fingerprint, version
from fused_step.emitters import cuda
from fused_step.emitters.rows import Rows
from fused_step.emitters.text import Source
from fused_step.emitters.vectors import Vectors
from fused_step.interpreter import check, run
from fused_step.launch import FIRST_BUFFER, Target
from fused_step.memory import Memory, Write, without_hazards
from fused_step.scalars import Unsupported, new_graph
from fused_step.schedule import schedule


def results_of(jaxpr: Any, in_place: dict[int, int]) -> list[Write]:
    inputs = []
    for number, x in enumerate(jaxpr.in_avals):
        inputs.append(in_memory(Memory(x.dtype, x.size, FIRST_BUFFER + number), x.shape, x.dtype))
    writes = []
    for number, (x, like) in enumerate(zip(run(jaxpr, inputs), jaxpr.out_avals, strict=True)):
        if number in in_place:
            writes += x.changes(inputs[in_place[number]])
        else:
            writes += x.writes(Memory(like.dtype, like.size, FIRST_BUFFER + len(inputs) + number, rewritten=True))
    return without_hazards(writes)


def translate(jaxpr: Any, in_place: dict[int, int], target: Target) -> Source:
    buffers = FIRST_BUFFER + len(jaxpr.in_avals) + len(jaxpr.out_avals) + 1  # the last is scratch memory
    with new_graph("cuda" if target == "cuda" else "cpu", shares_loops=target in ("cuda", "warp")):
        statements = schedule(results_of(jaxpr, in_place))
        if target in ("cuda", "warp"):
            return cuda.emit(statements, buffers, on_gpu=target == "cuda")
        return (Rows if target == "rows" else Vectors)(statements).source(buffers)


def source_of(jaxpr: Any, in_place: dict[int, int], target: Target, settings: str) -> Source:
    """`in_place` maps an output to the input whose memory it takes over. `settings` are those that the rules read."""

    def write(path: Path) -> None:
        try:
            path.write_text(json.dumps(translate(jaxpr, in_place, target)))
        except Unsupported as error:  # kept too, so that the next refusal is quick
            path.write_text(json.dumps(str(error)))

    check(jaxpr.jaxpr)
    path = cached(f"{version()} {target} {settings} {in_place} {fingerprint(jaxpr)}", ".source", write)
    result = json.loads(path.read_text())
    if isinstance(result, str):
        raise Unsupported(result)
    return Source(*result)
