"""Says in an engine's own words what the rules say in the Trainer's."""

import re
from collections.abc import Mapping

from runlore.engines.engine import Engine
from runlore.engines.plain import PLAIN
from runlore.engines.transformers import TRANSFORMERS
from runlore.roles import is_held_out, role_of

_QUOTED = re.compile(r"`([^`]+)`")
_SENTENCE_END = re.compile(r"(?<=[.?!]) (?=[A-Z`])")
_TRAINERS_OWN = re.compile(r"[a-z]+(?:_[a-z0-9]+)+|.*\(.*\)")


def name_of_setting(engine: Engine, setting: str) -> str:
    """Nothing, where the engine has no such option."""
    return engine.settings.get(setting, PLAIN.settings.get(setting, ""))


def in_own_words(engine: Engine, text: str) -> str:
    """Without the sentences that name what only the Trainer has."""
    if engine is TRANSFORMERS:
        return text
    sentences = (_sentence(engine, sentence) for sentence in _SENTENCE_END.split(text))
    return " ".join(filter(None, sentences))


def in_own_keys(logged_as: Mapping[str, str], text: str) -> str:
    """With each held-out metric under the key that the log has for it."""
    keys = {name: key for name, key in logged_as.items() if is_held_out(name) and " + " not in key}
    names = "|".join(map(re.escape, sorted(keys, key=len, reverse=True)))
    return re.sub(rf"(?<![\w/])(?:{names})(?![\w/])", lambda name: keys[name[0]], text) if keys else text


def _sentence(engine: Engine, sentence: str) -> str:
    names = {name: _own_name(engine, name) for name in _QUOTED.findall(sentence)}
    if not all(names.values()) or re.search(r"\b(?:Trainer|TRL)\b", sentence):
        return ""
    # A plain name comes with its article, as in "the learning rate", and "a lower" has one already.
    sentence = _QUOTED.sub(lambda quoted: names[quoted[1]], sentence)
    return re.sub(r"\b([Aa] (?:lower|higher|fixed|smaller|larger|shorter|longer)) the ", r"\1 ", sentence)


def _own_name(engine: Engine, name: str) -> str:
    is_setting = name in engine.settings or name in PLAIN.settings
    is_trainers = is_setting or (_TRAINERS_OWN.fullmatch(name) and not role_of(name))
    return name_of_setting(engine, name) if is_trainers else f"`{name}`"
