"""Reference scores, such as a random policy's and a human's, that become 0 and 1."""

import csv
import math
from pathlib import Path

References = dict[str, tuple[float, float]]  # low and high, by environment
COLUMNS = ("env_id", "low", "high")


def read_references(path: Path, env_ids: list[str]) -> References:
    """From a CSV file, which must have a row for each of these environments."""
    try:
        reader = csv.DictReader(path.read_text("utf-8-sig").splitlines(), restval="", skipinitialspace=True)
        rows = list(reader)
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(f"--reference {path} cannot be read: {error}") from error
    if not set(COLUMNS) <= set(reader.fieldnames or ()):
        raise ValueError(f"--reference {path} must start with the line {','.join(COLUMNS)}")

    references = {}
    for env_id in env_ids:
        own = [row for row in rows if row["env_id"].strip().lower() == env_id.lower()]
        if len(own) != 1:
            raise ValueError(f"--reference {path} must have one row for {env_id}, and has {len(own)}")
        try:
            low, high = float(own[0]["low"]), float(own[0]["high"])
        except ValueError:
            low = high = math.nan
        if low == high or not math.isfinite(high - low):
            raise ValueError(f"--reference {path} must have two different numbers for {env_id}")
        references[env_id] = low, high
    return references
