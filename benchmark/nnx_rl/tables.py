"""A table as CSV, Markdown and LaTeX. Text stays text in each."""

import csv
import io
import math
import re
from typing import Any

Table = list[list[Any]]  # the header, then the rows. Columns named low and high are the interval of the one before
LATEX_NAMES = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def cell(value: Any, digits: int) -> str:
    if isinstance(value, str):
        return value
    return "" if math.isnan(value) else f"{value:.0f}" if value == round(value) else f"{value:.{digits}g}"


def to_csv(table: Table) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = lambda x: f"'{x}" if isinstance(x, str) and re.match(r"\s*[-=+@]|[\t\r]", x) else cell(x, 10)
    csv.writer(buffer := io.StringIO()).writerows(map(safe, row) for row in table)
    return buffer.getvalue().encode()


def for_reading(table: Table) -> list[list[str]]:
    """Rounded, with each interval beside its value, and without empty columns."""
    columns: list[list[str]] = []
    for header, *values in zip(*table, strict=True):
        texts = [cell(value, 4) for value in values]
        if ending := {"low": " [{},", "high": " {}]"}.get(header.split()[-1]):
            columns[-1][1:] = [x + ending.format(y) if y else x for x, y in zip(columns[-1][1:], texts, strict=True)]
        else:
            columns.append([header, *texts])
    return [list(row) for row in zip(*(column for column in columns if any(column[1:])), strict=True)]


def to_markdown(table: Table) -> str:
    escape = lambda text: re.sub(r"[\\`*<$]|\](?=\()|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))
    header, *rows = ([*map(escape, row)] for row in for_reading(table))
    return markdown_table(header, rows)


def to_latex(table: Table) -> str:
    """A tabular that needs the package booktabs."""
    spell = lambda match: rf"\text{LATEX_NAMES[match[0]]}{{}}" if match[0] in LATEX_NAMES else "\\" + match[0]
    escape = lambda text: re.sub(r"[\\~^<>|&%$#_{}]", spell, " ".join(text.split()))
    rows = for_reading(table)
    header, *body = ("{}" + " & ".join(map(escape, row)) + r" \\" for row in rows)  # {} keeps a leading [ as text
    lines = [rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])
