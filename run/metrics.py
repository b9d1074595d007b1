"""Reading metrics.jsonl back, as a killed run or an editor may have left it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from errors import UserError


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines that are whole, in the order of their steps. Of a step that comes twice, the later line counts."""
    try:
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    records = {}
    for line in lines:
        with suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                records[record["step"]] = record
    return [records[step] for step in sorted(records)]
