"""Reference scores, such as a random policy's and a human's, that become 0 and 1."""

import csv
import math
import re
from pathlib import Path
from typing import NamedTuple

References = dict[str, tuple[float, float]]  # low and high, by environment
COLUMNS = ("env_id", "low", "high")
DELIMITERS = ",;\t|"
THOUSANDS = r"[-+]?[1-9]\d{0,2}[,.]\d{3}"  # 7,127 may be about seven, or about seven thousand


class Line(NamedTuple):
    number: int
    cells: dict[str, str]  # by column


def tidy(cells: list[str]) -> list[str]:
    """Without the spaces around each, or the empty ones that a spreadsheet adds at the end."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def column_name(cell: str) -> str:
    return cell.lower().replace(" ", "_").replace("-", "_")


def read_lines(text: str) -> list[Line]:
    """The rows below the header, which is the first line to name the three columns with one of the delimiters."""
    for delimiter in DELIMITERS:
        reader = csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True)
        headers = ([column_name(cell) for cell in tidy(row)] for row in reader)
        if header := next((names for names in headers if set(COLUMNS) <= set(names)), None):
            break
    else:
        raise ValueError(f"must start with the line {','.join(COLUMNS)}")
    if twice := [name for name in COLUMNS if header.count(name) > 1]:
        raise ValueError(f"has two columns named {twice[0]}")

    lines = []
    for cells in map(tidy, reader):
        if len(cells) > len(header):
            raise ValueError(
                f"has {len(cells)} cells in line {reader.line_num}, and {len(header)} in its header. "
                "Write numbers with a decimal point and no other marks, as in 7127.7"
            )
        lines.append(Line(reader.line_num, dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False))))
    return lines


def number(line: Line, column: str, has_commas: bool) -> float:
    """A comma is a decimal one. In a file that has any, a mark that may stand between thousands is refused."""
    text = line.cells[column].replace("\N{MINUS SIGN}", "-")
    try:
        value = math.nan if has_commas and re.fullmatch(THOUSANDS, text) else float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"has {text!r} as {column} in line {line.number}. Write the numbers as in 7127.7")
    return value


def ends(lines: list[Line], env_id: str) -> tuple[float, float]:
    own = [line for line in lines if line.cells["env_id"].lower() == env_id.lower()]
    if len(own) != 1:
        raise ValueError(f"must have one row for {env_id}, and has {len(own)}")
    has_commas = any("," in line.cells["low"] + line.cells["high"] for line in lines)
    low = number(own[0], "low", has_commas)
    high = number(own[0], "high", has_commas)
    if low == high or not math.isfinite(high - low):
        raise ValueError(f"must have two different numbers for {env_id}, in line {own[0].number}")
    return low, high


def read_references(path: Path, env_ids: list[str]) -> References:
    """From a CSV file, which must have a row for each of these environments."""
    try:
        lines = read_lines(path.read_text("utf-8-sig"))
        return {env_id: ends(lines, env_id) for env_id in env_ids}
    except (OSError, UnicodeError, csv.Error) as error:
        raise ValueError(f"--reference {path} cannot be read as a CSV file in UTF-8: {error}") from error
    except ValueError as error:
        raise ValueError(f"--reference {path} {error}") from error
