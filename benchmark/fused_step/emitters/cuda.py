"""For an NVIDIA GPU. A row gets a thread, or a warp whose lanes share its long loops and repeat the rest."""

from collections.abc import Sequence

from fused_step.emitters.text import C_TYPES, Emitter, Source, header
from fused_step.memory import Memory
from fused_step.scalars import BOOL, trips_of
from fused_step.schedule import Call, Put, Repeat, Statement, flattened, memories_read

WARP = 32
WARP_FROM = 512  # trips of one loop
MAX_LOCAL = 1024  # cells of a memory that a lone thread keeps as an array of its own


class Cuda(Emitter):
    def __init__(self, statements: Sequence[Statement]):
        super().__init__()
        loops = [x for x in flattened(statements) if isinstance(x, Repeat) and x.parallel]
        self.lanes = WARP if any(trips_of(loop.variable) >= WARP_FROM for loop in loops) else 1
        self.pointers: dict[Memory, str] = {}
        self.head: list[str] = []
        self.scratch_words = 1
        self.shared = False  # whether this is inside a loop that the lanes share, or that lane 0 runs alone
        self.read: set[Memory] = set()  # since the lanes last waited for each other
        self.written: dict[Memory, bool] = {}  # likewise, and whether lane 0 alone did

    def pointer(self, memory: Memory) -> str:
        if memory not in self.pointers:
            name = self.pointers[memory] = f"m{len(self.pointers)}"
            c_type = C_TYPES[memory.dtype]
            if memory.buffer is not None:
                self.head.append(f"{c_type}* {name} = ({c_type}*)buffer{memory.buffer} + row * {memory.size};")
                return name
            c_type = "int" if memory.dtype == BOOL else c_type  # a skipped loop may leave any bits
            if self.lanes == 1 and memory.size <= MAX_LOCAL:
                self.head.append(f"{c_type} {name}[{memory.size}];")
            else:
                self.head.append(f"{c_type}* {name} = ({c_type}*)(scratch + {self.scratch_words});")
                self.scratch_words += memory.size
        return self.pointers[memory]

    def sync(self) -> str:
        self.read.clear()
        self.written.clear()
        return "SYNC;"

    def statement(self, statement: Statement) -> list[str]:
        if self.lanes == 1 or self.shared:
            return super().statement(statement)
        if isinstance(statement, Repeat) and statement.carried:
            return [self.sync(), *super().repeat(statement)[:-1], self.sync(), "}", "SYNC;"]
        alone = isinstance(statement, Put)
        reads = memories_read(statement)
        writes = {x.memory for x in flattened([statement]) if isinstance(x, Put | Call)}
        overwrites = any(not (alone and self.written[memory]) for memory in writes & self.written.keys())
        lines = [self.sync()] if reads & self.written.keys() or writes & self.read or overwrites else []
        self.read |= reads
        self.written |= dict.fromkeys(writes, alone)
        if alone:
            return [*lines, "if (lane == 0) " + super().statement(statement)[0]]
        return lines + (self.on_lanes(statement) if isinstance(statement, Repeat) else super().statement(statement))

    def on_lanes(self, repeat: Repeat) -> list[str]:
        self.shared = True
        body = self.body(repeat)
        self.shared = False
        head = f"FOR_EACH({self.name(repeat.variable)}, {trips_of(repeat.variable)})"
        if not repeat.parallel:
            head = f"if (lane == 0) {self.loop_head(repeat)}"
        lines = [self.guarded(repeat.guard, head + " {"), *body, "}"]
        if total := repeat.total:
            lines.insert(0, f"{self.type(total)} {self.name(total)} = {self.neutral(total)};")
            lines.append("for (int gap = LANES / 2; gap; gap /= 2) {")
            lines.append(f"const {self.type(total)} other = from_lane({self.name(total)}, lane ^ gap);")
            lines += [self.accumulate(total, "other"), "}"]
        return lines


def kernel(
    lines: Sequence[str], lanes: int, buffers: int, on_gpu: bool, declarations: Sequence[str] = (), work: int = 1000
) -> str:
    """Statements that see `row`, `lane`, and `buffer2` and up. Buffer 0 counts the rows, and 1 marks the active.

    `work` is roughly the operations of a row, from which a CPU chooses how many threads to use.
    """
    parts = [f"#define LANES {lanes}", f"#define BUFFERS {buffers}"]
    parts += [header("warp.h")] if lanes > 1 and not on_gpu else []
    parts += [header("runtime.h"), *([] if on_gpu else [header("exponential.h")]), *declarations]
    if on_gpu:
        signature = ", ".join(f"void* buffer{k}" for k in range(buffers))
        parts += [
            f'extern "C" __global__ void __launch_bounds__({max(lanes, WARP)}) fused_step({signature}) {{',
            "const long long row = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / LANES;",
            "const int lane = threadIdx.x % LANES;",
            "if (row >= *(int*)buffer0 || !((bool*)buffer1)[row]) return;",
        ]
        return "\n".join([*parts, *lines, "}"])
    parts.append("static void run_row(long long row, int lane, void* const* buffers) {")
    parts += [f"void* buffer{k} = buffers[{k}];" for k in range(buffers)]
    parts += [*lines, "}", "#define WIDTH 1", "#define SLOTS 1", f"#define WORK {work}", header("group.h")]
    row = "on_all_lanes([&](int lane) { run_row(group.rows[0], lane, group.buffers); });"
    parts += ["static void run_group(float*, const Group& group) {"]
    parts += [row if lanes > 1 else "run_row(group.rows[0], 0, group.buffers);", "}"]
    return "\n".join([*parts, header("handler.h")])


def emit(statements: Sequence[Statement], buffers: int, on_gpu: bool) -> Source:
    """The last buffer is scratch memory. Off a GPU, a CPU plays the warp, so that this text can be tested."""
    emitter = Cuda(statements)
    lines = emitter.block(statements)
    scratch = f"unsigned* scratch = (unsigned*)buffer{buffers - 1} + row * {emitter.scratch_words};"
    text = kernel([scratch, *emitter.head, *lines], emitter.lanes, buffers, on_gpu, emitter.declarations())
    return Source(text, emitter.lanes, emitter.scratch_words)
