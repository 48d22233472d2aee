"""Your own rules and engines. A plugin is loaded only when it is named, since that runs its code."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from runlore.engines import Engine, engines
from runlore.errors import RunloreError
from runlore.rules import RULES
from runlore.rules._base import EVERY_OBJECTIVE, Do, Facts, Findings, Rule, Scale, Set, Unchecked, found, rule
from runlore.words import first_line

__all__ = [
    "EVERY_OBJECTIVE", "Do", "Engine", "Facts", "Findings", "Scale", "Set", "Unchecked", "found", "load",
    "rule",
]  # fmt: skip

_loaded: set[str] = set()


def load(name: str) -> None:
    """Add the rules and engines of a module, or of a .py file, to those of this process."""
    if name in _loaded:
        return
    try:
        members = list(vars(_imported(name)).values())
    except Exception as error:
        raise RunloreError(
            f"the plugin {name} cannot be loaded ({type(error).__name__}: {first_line(error)})"
        ) from None
    rules = [item for item in members if isinstance(item, Rule) and RULES.get(item.name) is not item]
    own_engines = [item for item in members if isinstance(item, Engine) and item not in engines()]
    if not rules and not own_engines:
        raise RunloreError(f"the plugin {name} holds no rule and no engine")
    taken = {*RULES, *(engine.name for engine in engines())}
    if clash := next(
        (own for own in (*(r.name for r in rules), *(e.name for e in own_engines)) if own in taken), None
    ):
        raise RunloreError(f"the plugin {name} has {clash}, whose name is taken")
    RULES.update({item.name: item for item in rules})
    engines()[:0] = own_engines
    _loaded.add(name)


def _imported(name: str) -> ModuleType:
    if not name.endswith(".py"):
        # Last, so that no file in the working folder stands in for a library.
        sys.path += {str(Path.cwd())} - {*sys.path}
        return import_module(name)
    spec = spec_from_file_location(f"runlore_plugin_{Path(name).stem}", name)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
