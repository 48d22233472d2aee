"""A repository on the Hugging Face Hub as a tree of files. Only logs and arguments are ever fetched."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

from runlore.errors import RunloreError
from runlore.extras import require
from runlore.readers.trees import Entry, Refusal, Stamp
from runlore.words import first_line

_ADDRESS = re.compile(
    r"(?P<root>hf://(?:(?P<type>model|dataset|space)s/|(?!(?:model|dataset|space)s/))"
    r"(?P<repository>[\w.-]+/[\w.-]+)"
    # Only the Hub's own refs may hold a bare slash. In any other revision it is written %2F.
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?)(?:/.*)?"
)
_WEIGHTS = re.compile(
    r".*(?:\.(?:safetensors|pt|pth|ckpt|gguf|onnx|h5|msgpack|distcp)|(?<!training_args)\.bin)"
)


class Hub:
    def __init__(self, address: str) -> None:
        if not (found := _ADDRESS.fullmatch(address)):
            raise RunloreError(
                "a Hub address is hf://owner/model, hf://datasets/owner/name or hf://spaces/owner/name, "
                "then @revision or /path if need be"
            )
        self._root = found["root"]
        self._repository: dict[str, Any] = {
            "repo_id": found["repository"],
            "repo_type": found["type"],
            "revision": found["revision"] and unquote(found["revision"]),
        }
        self._listings: dict[str, list[Any]] = {}
        require("reading from the Hub", "hub", "huggingface_hub")
        from huggingface_hub import HfApi

        self._api = HfApi()

    def is_folder(self, path: str) -> bool:
        return path == self._root or not hasattr(self._item(path), "size")

    def entries(self, folder: str) -> list[Entry]:
        return [
            Entry(f"{self._root}/{item.path}", item.path.rpartition("/")[2], not hasattr(item, "size"))
            for item in self._listing(folder)
        ]

    def stamp(self, path: str) -> Stamp:
        item = self._item(path)
        return Stamp(item.size, item.blob_id)

    def read(self, path: str) -> bytes:
        if _WEIGHTS.fullmatch(path):
            raise RunloreError("it holds weights, which runlore never fetches")
        # Not into the user's cache, where a snapshot without weights would look like a broken model.
        with TemporaryDirectory() as folder, _explained(), _without_progress_bars():
            copy = self._api.hf_hub_download(filename=self._inner(path), cache_dir=folder, **self._repository)
            return Path(copy).read_bytes()

    def stream(self, path: str) -> None:
        return None

    def _inner(self, path: str) -> str:
        return path.removeprefix(self._root).strip("/")

    def _listing(self, folder: str) -> list[Any]:
        if (inner := self._inner(folder)) not in self._listings:
            with _explained():
                listed = self._api.list_repo_tree(path_in_repo=inner or None, **self._repository)
                self._listings[inner] = list(listed)
        return self._listings[inner]

    def _item(self, path: str) -> Any:
        inner = self._inner(path)
        for item in self._listing(f"{self._root}/{inner.rpartition('/')[0]}"):
            if item.path == inner:
                return item
        raise FileNotFoundError(errno.ENOENT, "The repository has no such file or folder")


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from huggingface_hub import constants, utils

    # `disable_progress_bars` is no context manager before 1.14, and warns where the environment decides.
    if utils.are_progress_bars_disabled() or constants.HF_HUB_DISABLE_PROGRESS_BARS is not None:
        yield
        return
    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()


@contextmanager
def _explained() -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:
        # A download wraps the server's refusal in an error about the local cache.
        causes = (error, error.__cause__)
        for kind, message in (
            (
                errors.GatedRepoError,
                "the repository is gated: accept its terms on the Hub, then run `hf auth login`",
            ),
            (
                errors.RepositoryNotFoundError,
                "there is no such repository, or it is private and you are not logged in",
            ),
            (errors.RevisionNotFoundError, "the repository has no such revision"),
            (errors.OfflineModeIsEnabled, "HF_HUB_OFFLINE is set"),
        ):
            if any(isinstance(cause, kind) for cause in causes):
                raise Refusal(message) from None
        if getattr(getattr(error, "response", None), "status_code", None) == 404:
            raise FileNotFoundError(errno.ENOENT, "The repository has no such file or folder") from None
        raise Refusal(f"the Hub cannot be reached ({first_line(error.__cause__ or error)})") from None
