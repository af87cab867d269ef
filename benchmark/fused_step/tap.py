"""Samples of what a CPU kernel is really given and really returns, taken as it runs and without a call to Python."""

import ctypes
import gc
import itertools
import threading
import weakref
from typing import Any

import numpy as np

from fused_step.build import library
from fused_step.comparison import ROWS, Judge, Samples
from fused_step.emitters.text import Source, header
from fused_step.launch import FIRST_BUFFER

RAMP = 32  # the mean gap between samples grows by one for each this many rows, until it is the interval
MAX_BYTES = 2**25  # of the samples that wait for a check
MAX_RECORDS = 1024
OPEN: weakref.WeakValueDictionary[str, "Tap"] = weakref.WeakValueDictionary()  # by their text
OPENING = threading.Lock()


def interval_for(operations: int) -> int:
    """The mean number of rows from one sample to the next. A larger step costs more to check."""
    return max(1024, operations // 2)


class Tap:
    """A small library of its own, whose `source` is launched in the place of the kernel's."""

    def __init__(self, kernel: Source, use: str, judge: Judge):
        self.judge = judge
        self.record = np.dtype([("", x.dtype, x.shape) for x in (*judge.input_types, *judge.output_types)])
        self.capacity = min(max(MAX_BYTES // self.record.itemsize, ROWS), MAX_RECORDS)
        path = library(kernel.text)
        with OPENING:
            text = f"// For {use} with {path.stem}\n{self.constants()}\n{header('tap.h')}"
            if text + "// 0" in OPEN:
                gc.collect()  # an earlier run's tap gives its name back, and the same name finds XLA's cached program
            text = next(each for number in itertools.count() if (each := f"{text}// {number}") not in OPEN)
            self.library = ctypes.CDLL(str(library(text)))
            self.library.open_tap(ctypes.CDLL(str(path)).handler)
            weakref.finalize(self, self.library.close_tap)
            OPEN[text] = self
        self.source = kernel._replace(text=text)

    def constants(self) -> str:
        sizes = [self.record[name].itemsize for name in self.record.names or ()]
        values = {
            "INPUTS": len(self.judge.input_types),
            "ARRAYS": len(sizes),
            "SIZES[]": f"{{{', '.join(map(str, sizes))}}}",
            "RECORD": self.record.itemsize,
            "FIRST_BUFFER": FIRST_BUFFER,
            "CAPACITY": self.capacity,
            "INTERVAL": interval_for(self.judge.work.operations),
            "RAMP": RAMP,
        }
        return "\n".join(f"static const long {name} = {value};" for name, value in values.items())

    def is_due(self) -> bool:
        """Whether enough samples wait to make good use of the plain step's batch."""
        return self.library.waiting() >= (min(2 * ROWS, self.capacity) if self.judge.steps else 1)

    def is_empty(self) -> bool:
        return not self.library.waiting()

    def take(self) -> Samples:
        records: Any = np.empty(self.capacity, self.record)
        count = self.library.take(ctypes.c_void_p(records.ctypes.data))
        arrays = [records[name][:count] for name in records.dtype.names]
        inputs = len(self.judge.input_types)
        return Samples(arrays[:inputs], arrays[inputs:])
