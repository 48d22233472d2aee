"""Runs the rules on a set-up, and says what is right about it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from runlore.report import SEVERITIES, Do, Finding
from runlore.rules import RULES
from runlore.rules.setup._setup import Setup
from runlore.rules.setup.early_signs import EARLY_SIGNS
from runlore.words import number, percent


def findings_of(
    setup: Setup, ignore: Collection[str], options: Mapping[str, Mapping[str, float]]
) -> list[Finding]:
    """The gravest first."""
    found = {sign.__name__.replace("_", "-"): [*sign(setup)] for sign in EARLY_SIGNS}
    found |= {
        n: [*rule.check(setup, **options.get(n, {}))] for n, rule in RULES.items() if rule.before_training
    }
    if setup.crash and not any(finding.reaches("error") for own in found.values() for finding in own):
        name, quote = setup.crash
        advice = (Do("Fix that error."),) * (name == "run-ended-early")
        found[name] = [Finding("error", f"A batch fails with {quote}", actions=advice)]
    findings = [
        replace(
            one,
            rule=name,
            advice=" ".join(a.text for a in one.actions if isinstance(a, Do)) or RULES[name].page.fix,
        )
        for name, own in found.items()
        for one in own
        if name not in ignore
    ]
    return sorted(findings, key=lambda finding: -SEVERITIES.index(finding.severity))


def summary_of(setup: Setup) -> list[str]:
    lines, rows = [], len(setup.examples)
    if rows:
        trained, tokens = (
            sum(len(one.trained) + one.trained_padding for one in setup.examples),
            sum(len(one.tokens) + one.trained_padding for one in setup.examples),
        )
        cut = f", and {percent(len(setup.truncated) / rows)} are truncated" * setup.has_answers
        lines.append(
            f"{rows:,} sampled rows train {trained / rows:,.1f} of {tokens / rows:,.1f} tokens each{cut}."
        )
    if size := sum(weight.size for weight in setup.weights):
        moving = sum(weight.size for weight in setup.weights if weight.is_trainable)
        lines.append(f"{moving:,} of {size:,} weights are trainable ({percent(moving / size)}).")
    if setup.first_loss is not None:
        lines.append(f"The first loss, of two rows, is {number(setup.first_loss)}{_expected(setup)}.")
    if setup.compared_rows and not setup.shared_rows:
        lines.append(
            f"None of {setup.compared_rows:,} sampled evaluation rows was found among the training rows."
        )
    return lines


def _expected(setup: Setup) -> str:
    if setup.kind == "preference":
        return ", where no preference gives 0.693 in DPO and reward models, and 0.5 in KTO"
    is_text = setup.kind in ("causal", "masked", "seq2seq") and "token" in setup.indices
    choices = setup.indices["token"][2] if is_text else setup.class_count if setup.classes else 0
    if choices < 2:
        return ""
    guess = (
        f", where a guess among {choices:,} {'tokens' if is_text else 'classes'} gives "
        f"{number(math.log(choices))}"
    )
    return guess + " and a pretrained model should give less" * (is_text and setup.is_pretrained)
