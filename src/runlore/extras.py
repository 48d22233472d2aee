"""Says what to install, before an import would fail with less help."""

from importlib.util import find_spec

from runlore.errors import RunloreError
from runlore.words import listing


def require(purpose: str, extra: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise RunloreError(
            f"{purpose} needs {listing(missing, 9)}. In runlore's folder, run: pip install '.[{extra}]'"
        )
