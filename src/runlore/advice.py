"""Makes one plan of all findings' actions. A report's text, its JSON and `--fix` all come from that plan."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from runlore.engines.wording import in_own_words, name_of_setting
from runlore.recover import Facts
from runlore.report import RECOVER, SEVERITIES, Action, Do, Finding, Scale, Set
from runlore.rules import BROKE, RULES, WORSE
from runlore.words import listing, number


def resolve(facts: Facts, findings: Sequence[Finding]) -> list[Finding]:
    """Only a root fault sets anything. A setting changes once: the graver fault wins, then the earlier."""
    faults = [finding for finding in findings if finding.reaches("warning")]
    may_raise = not any(RULES[finding.rule].shows in (BROKE, WORSE) for finding in faults)
    taken: dict[str, str] = {}
    resolved = {}
    for finding in sorted(findings, key=lambda finding: -SEVERITIES.index(finding.severity)):
        if finding.caused_by:
            advice = f"Fix {finding.caused_by}: this follows from it."
            resolved[finding.rule] = replace(finding, advice=advice, causes=())
            continue
        actions = [
            _concrete(facts, action) for action in finding.actions if _applies(facts, action, may_raise)
        ]
        leaders = [taken[a.setting] for a in actions if not isinstance(a, Do) and a.setting in taken]
        actions = [a for a in actions if isinstance(a, Do) or (finding in faults and a.setting not in taken)]
        taken |= {action.setting: finding.rule for action in actions if not isinstance(action, Do)}
        actions += [Do(f"Make the change given under {leaders[0]}.")] if leaders else []
        resolved[finding.rule] = replace(
            finding,
            causes=_causes(facts, finding),
            advice=_in_words(facts, actions) or "No setting is known to fix this.",
            changes={action.setting: action.value for action in actions if isinstance(action, Set)},
            guard="recover" if RECOVER in actions else None,
        )
    return [resolved[finding.rule] for finding in findings]


def _causes(facts: Facts, finding: Finding) -> tuple[str, ...]:
    return tuple(filter(None, (in_own_words(facts.engine, cause) for cause in finding.causes)))


def _applies(facts: Facts, action: Action, may_raise: bool) -> bool:
    if (
        not facts.run.is_trainers
        and not isinstance(action, Do)
        and not name_of_setting(facts.engine, action.setting)
    ):
        return False
    if isinstance(action, Do):
        return action != RECOVER or not any(i.action in ("skip", "rollback") for i in facts.run.interventions)
    now = facts.recipe.get(action.setting)
    if action.setting == "learning_rate" and not may_raise:
        return action.factor < 1 if isinstance(action, Scale) else action.value < facts.peak_rate
    return isinstance(action, Scale) or not now or now.value != action.value


def _concrete(facts: Facts, action: Action) -> Action:
    """A factor becomes a value where the present one is known. `--fix` can give only a Trainer the guard."""
    if action == RECOVER and not facts.run.is_trainers:
        return Do("Turn on `max_grad_norm`, and skip any batch whose loss is not finite.")
    if not isinstance(action, Scale):
        return action
    now = _present(facts, action.setting)
    if not now:
        return action
    value = now * action.factor
    return Set(action.setting, round(value) if isinstance(now, int) and value >= 1 else float(f"{value:.1g}"))


def _present(facts: Facts, setting: str) -> float | None:
    return facts.peak_rate if setting == "learning_rate" else facts.setting(setting)


def _in_words(facts: Facts, actions: Sequence[Action]) -> str:
    sentences = []
    for kind, group in groupby(actions, type):
        clauses = [_clause(facts, action) for action in group]
        is_whole = kind is Do or not facts.run.is_trainers
        sentences += clauses if is_whole else [f"{'Set' if kind is Set else 'Use'} {listing(clauses)}."]
    return " ".join(filter(None, sentences))


def _clause(facts: Facts, action: Action) -> str:
    if isinstance(action, Do):
        return in_own_words(facts.engine, action.text)
    name = name_of_setting(facts.engine, action.setting)
    if isinstance(action, Scale):
        times = number(max(action.factor, 1 / action.factor), 2)
        change = f"about {times} times {'higher' if action.factor > 1 else 'lower'}"
        return f"a `{action.setting}` {change}" if facts.run.is_trainers else f"Make {name} {change}."
    now = _present(facts, action.setting)
    is_rough = action.setting in facts.recipe and facts.recipe[action.setting].certainty == "estimate"
    was = f"it was {'about ' * is_rough}{number(now)}" if now and not isinstance(now, bool) else ""
    gloss = "; ".join(filter(None, [action.gloss, was]))
    gloss = f" ({gloss})" if gloss else ""
    if facts.run.is_trainers:
        return f"`{action.setting}={_literal(action.value)}`{gloss}"
    return f"Use {name}." if action.value is True else f"Set {name} to {_literal(action.value)}{gloss}."


def _literal(value: Any) -> str:
    if isinstance(value, float):
        return number(value, 6)
    return json.dumps(value) if isinstance(value, str | list) else str(value)
