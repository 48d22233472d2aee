"""The sizes past which input is refused. Each is far above any real log."""

from runlore.errors import RunloreError

MAX_BYTES = 1 << 30
MAX_DECOMPRESSED_BYTES = 1 << 29
MAX_NESTING = 100
MAX_METRICS = 20_000
MAX_SIDE_FILE_BYTES = 1 << 22
MAX_FOLDERS = 20_000
MAX_FOLDER_DEPTH = 4
# Beyond this a float no longer holds every whole number.
MAX_STEP = 1 << 53


def mebibytes(size: int) -> str:
    return f"{size >> 20:,} MiB"


def check_metric_count(names: int) -> None:
    if names > MAX_METRICS:
        raise RunloreError(f"it has more than the limit of {MAX_METRICS:,} metric names")
