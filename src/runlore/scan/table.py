"""The Parquet table of a scan, and its schema."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from runlore.errors import RunloreError
from runlore.files import replacing
from runlore.scan.rows import Row

# Columns may be added within a version. Any other change needs a new one, and a migration in `read`.
SCHEMA_VERSION = 1
_VERSION_KEY = b"runlore.scan.schema_version"
_ROWS_PER_GROUP = 500
_TEXT, _WHOLE, _REAL, _NAMES = pa.string(), pa.int64(), pa.float64(), pa.list_(pa.string())
_SCHEMA = pa.schema(
    {
        "path": _TEXT, "run": _WHOLE, "name": _TEXT, "log": _TEXT, "format": _TEXT,
        "objective": _TEXT, "status": _TEXT, "outcome": _TEXT, "verdict": _TEXT, "severity": _TEXT,
        "findings": _NAMES, "causes": _NAMES, "notes": _NAMES,
        "last_step": _WHOLE, "planned_steps": _WHOLE, "epochs": _REAL, "steps_per_second": _REAL,
        "wasted_steps": _WHOLE, "wasted_seconds": _REAL, "checkpoint_to_keep": _WHOLE,
        "learning_rate": _REAL, "lr_scheduler_type": _TEXT, "warmup_steps": _WHOLE,
        "effective_batch_size": _WHOLE, "recipe": _TEXT,
        "metric": _TEXT, "final_value": _REAL, "best_eval_loss": _REAL,
        "final_metrics": pa.map_(_TEXT, _REAL),
        "unread": _NAMES, "error": _TEXT, "fingerprint": _TEXT, "schema_version": _WHOLE,
    },
    metadata={_VERSION_KEY: str(SCHEMA_VERSION)},
)  # fmt: skip
_COUNTS = [field.name for field in _SCHEMA if field.type == _WHOLE]


def write(path: Path, rows: Iterator[Row]) -> None:
    with replacing(path) as draft, pq.ParquetWriter(draft, _SCHEMA, compression="zstd") as writer:
        while group := list(islice(rows, _ROWS_PER_GROUP)):
            writer.write_table(pa.Table.from_pylist(list(map(_fitted, group)), _SCHEMA))


def _fitted(row: Row) -> Row:
    """A log can state a count that no column holds."""
    counts = {name: int(row[name]) if abs(row[name]) < 2**62 else None for name in _COUNTS if row.get(name)}
    finals = row.get("final_metrics")
    return row | counts | {"schema_version": SCHEMA_VERSION, "final_metrics": finals and dict(finals)}


def read(path: Path) -> Iterator[Row]:
    try:
        file = pq.ParquetFile(path)
        version = (file.schema_arrow.metadata or {}).get(_VERSION_KEY)
        if version is None:
            raise RunloreError("it exists, and is no scan table; name another file")
        if version != str(SCHEMA_VERSION).encode():
            raise RunloreError("it was written by a newer runlore; name another file")
        for batch in file.iter_batches(_ROWS_PER_GROUP):
            yield from batch.to_pylist()
    except pa.ArrowException:
        raise RunloreError("it exists, and is damaged or no scan table; name another file") from None
