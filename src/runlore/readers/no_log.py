"""Names what a file is, once it has turned out to be no log."""

import re

from runlore.errors import RunloreError
from runlore.readers.limits import MAX_NESTING

_BINARY = {
    b"PK\x03\x04": "a zip archive (a weights file or training_args.bin is one; save a workbook as CSV)",
    b"\x80": "a pickle, which runlore never loads",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF": "a PDF",
    b"PAR1": "a Parquet table",
    b"BZh9": "bzip2-compressed; unpack it first",
    b"\xfd7zXZ": "xz-compressed; unpack it first",
    b"\x28\xb5\x2f\xfd": "zstd-compressed; unpack it first",
}
_WEB_PAGE = rb"(?i)\A\s*<(?:!doctype|html|\?xml|head|body)"
# Tried in order on the start of the file.
_SIGNS = (
    (rb"\Aversion https://git-lfs", "it is a Git LFS pointer; run `git lfs pull` to fetch the file itself"),
    (_WEB_PAGE, "it is a web page; download the raw file instead"),
    (
        rb"(?i)\A\s*(?:404|entry not found|repository not found|not found)",
        "it is a server's 'not found' reply",
    ),
    (rb"\*\*\* \w+ metrics \*\*\*", "it is only the closing summary; give the lines before it too"),
    (rb'(?s)\A.{8}\{"(?:__metadata__|[^"]+":\{"dtype)', "it holds model weights"),
    (rb"[\0-\x06]", "it is a binary file"),
    (rb"(?:\[\s*){%d}|(?:\{\s*\"\w*\"\s*:\s*){%d}" % (MAX_NESTING, MAX_NESTING), None),
    (rb'"log_history"\s*:\s*[^\s\[]', "its log_history is not a list"),
    (rb'"(?:architectures|model_type)"\s*:', "it is a model config; give the trainer_state.json beside it"),
    (rb'"peft_type"\s*:', "it is an adapter config; give the trainer_state.json beside it"),
    (rb'"(?:tokenizer_class|added_tokens\w*)"\s*:', "it is a tokenizer file"),
    (
        rb'"per_device_train_batch_size"\s*:',
        "it holds training arguments; give the trainer_state.json beside it",
    ),
    (
        rb'"(?:best_metric|is_local_process_zero)"\s*:',
        "it is a trainer state that was cut before its first row",
    ),
    (rb'\A\s*[\[{]\s*(?:["\[\]{}]|[\d.]+\s*[,\]]\s*(?:\d|\Z)|\Z)', "it is JSON without a log_history"),
)


def refuse_binary(data: bytes) -> None:
    for magic, what in _BINARY.items():
        if data.startswith(magic):
            raise RunloreError(f"not a training log: it is {what}")


def is_web_page(data: bytes) -> bool:
    """A file viewer's page can hold part of the log, which must not pass for the whole."""
    return re.match(_WEB_PAGE, data[:1000]) is not None


def not_a_log(data: bytes) -> RunloreError:
    for sign, cause in _SIGNS:
        if re.search(sign, data[:16_384]):
            cause = cause or f"it is nested deeper than the limit of {MAX_NESTING} levels"
            return RunloreError(f"not a training log: {cause}")
    return RunloreError(
        "not a training log: it has no log_history, no column named loss, "
        "no line such as `loss: 1.23`, and no crash"
    )
