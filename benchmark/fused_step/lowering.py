"""The passes in order: a jaxpr of one row becomes operations, a graph, statements, and then source text."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fused_step.arrays import in_memory
from fused_step.cache import cached, checksum, fingerprint, version
from fused_step.emitters import cuda
from fused_step.emitters.rows import Rows
from fused_step.emitters.simd import Simd
from fused_step.emitters.text import Source
from fused_step.emitters.vectors import Vectors
from fused_step.inlining import check, program_of
from fused_step.interpreter import run
from fused_step.launch import FIRST_BUFFER, Target
from fused_step.listing import listing
from fused_step.memory import Memory, Write, without_hazards
from fused_step.scalars import InternalError, Unsupported, new_graph
from fused_step.schedule import Statement, schedule
from fused_step.signs import mark_signs
from fused_step.states import Wiring
from fused_step.verifier import verify

DUMP = "FUSED_STEP_DUMP"  # the variable that names a folder for each kernel's graph and source


def results_of(jaxpr: Any, wiring: Wiring) -> list[Write]:
    block = program_of(jaxpr)
    for output, number in wiring.fed_back:
        block.inputs[number].sources.append(block.outputs[output])
    mark_signs(block, [] if wiring.is_step else block.outputs)
    inputs = []
    for number, x in enumerate(jaxpr.in_avals):
        inputs.append(in_memory(Memory(x.dtype, x.size, FIRST_BUFFER + number), x.shape, x.dtype))
    writes = []
    for number, (x, like) in enumerate(zip(run(block, inputs), jaxpr.out_avals, strict=True)):
        if number in wiring.in_place:
            writes += x.changes(inputs[wiring.in_place[number]])
        else:
            writes += x.writes(Memory(like.dtype, like.size, FIRST_BUFFER + len(inputs) + number, rewritten=True))
    return without_hazards(writes)


def translate(jaxpr: Any, wiring: Wiring, target: Target, inspect: Callable[[list[Statement]], Any]) -> Source:
    """`inspect` is shown the statements before they are verified."""
    buffers = FIRST_BUFFER + len(jaxpr.in_avals) + len(jaxpr.out_avals) + 1  # the last is scratch memory
    try:
        with new_graph(target):
            statements = schedule(results_of(jaxpr, wiring))
            inspect(statements)
            verify(statements)
            if target in ("cuda", "warp"):
                return cuda.emit(statements, buffers, on_gpu=target == "cuda")
            return {"rows": Rows, "simd": Simd}.get(target, Vectors)(statements).source(buffers)
    except (Unsupported, OSError, MemoryError):
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise InternalError(f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}") from error


def dump(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    print(f"{DUMP}: wrote {path}", file=sys.stderr)


def source_of(jaxpr: Any, wiring: Wiring, target: Target, settings: str) -> Source:
    """`settings` are those that the rules read."""

    def write(path: Path) -> None:
        try:
            path.write_text(json.dumps(translate(jaxpr, wiring, target, lambda statements: None)))
        except Unsupported as error:  # kept too, so that the next refusal is quick
            path.write_text(json.dumps(str(error)))

    check(jaxpr.jaxpr)
    description = f"{version()} {target} {settings} {wiring} {fingerprint(jaxpr)}"
    if folder := os.environ.get(DUMP):
        stem = Path(folder, checksum(description.encode())[:12])
        source = translate(jaxpr, wiring, target, lambda found: dump(stem.with_suffix(".graph"), listing(found)))
        dump(stem.with_suffix(".cu" if target == "cuda" else ".cc"), source.text)
        return source
    result = json.loads(cached(description, ".source", write).read_text())
    if isinstance(result, str):
        raise Unsupported(result)
    return Source(*result)
