"""The verdict as one line: the faults, the evidence of learning, or what to log."""

import math
from collections.abc import Sequence

import numpy as np

from runlore.outcomes import (
    evidence_of_learning,
    fits_perfectly,
    gain,
    improves,
    is_too_soon,
    lost_ground,
    useless_level,
)
from runlore.recover import Facts
from runlore.recover.progress import STREAMING_EPOCHS
from runlore.report import Finding, NotChecked, Outcome
from runlore.roles import TRAINING_WORDS, Signal, is_held_out, is_loss_term, role_of, words
from runlore.stats import mean, tail
from runlore.words import count, listing, number

_ENOUGH_ROWS = 20


def verdict(
    facts: Facts, outcome: Outcome, findings: Sequence[Finding], not_checked: Sequence[NotChecked]
) -> str:
    if outcome == "faulty":
        causes = [
            finding.rule for finding in findings if finding.reaches("warning") and not finding.caused_by
        ]
        is_ruined = any(finding.severity == "error" for finding in findings)
        return f"{'Went wrong' if is_ruined else 'Needs attention'}: {listing(causes)}."
    if outcome == "healthy" and (signal := evidence_of_learning(facts)):
        first, last = facts.trend(signal).first.value, facts.trend(signal).latest.value
        if signal is facts.loss and facts.run.signal("loss").values[-1] == 0:
            last = 0
        digits = 5 if signal.full_scale and 0.999 < last / signal.full_scale < 1 else 3
        ignored = sum(item.why == "ignored" for item in not_checked)
        caveat = f" ({count(ignored, 'rule')} ignored)" if ignored else ""
        return (
            f"Healthy: {signal.name} {'rose' if last > first else 'fell'} from {number(first)} to "
            f"{number(last, digits)}, "
            f"and no fault was found{caveat}.{_reservation(facts, findings, signal)}"
        )
    doubts = [finding.rule for finding in findings if finding.casts_doubt]
    if not facts.run.metrics and not facts.run.is_trainers:
        return "Unclear: the log holds no metrics. Give the lines that have the loss too."
    seems_to_gain = any(
        len(one.finite) > 1 and facts.trend(one).change < (-0.01 if one.is_held_out else -0.05)
        for one in (facts.main, facts.score, *facts.eval_losses)
    )
    why = (
        "its gain is too small, or its rows too few or too noisy, to prove that it learned"
        if seems_to_gain
        else "the log does not show that it learned"
    )
    if not doubts and (useless := useless_level(facts)):
        return (
            f"Unclear: no fault is certain, but {useless}. Look at a few of its outputs beside their labels."
        )
    if held_out := lost_ground(facts):
        why = f"{held_out.name} ends above its first value"
    if fits_perfectly(facts):
        why = "a loss that all but vanishes can also mean rote learning, or a leak"
    why = f"see the note on {listing(doubts)}" if doubts else why
    return f"Unclear: no fault is certain, but {why}. {_what_to_log(facts, doubts)}"


def _reservation(facts: Facts, findings: Sequence[Finding], signal: Signal) -> str:
    """What a reader of "healthy" should still know about the held-out data."""
    if broken := facts.run.broken_runs:
        runs = f"run{'s' * (len(broken) > 1)} {listing([str(place) for place in broken])}"
        return f" But the loss of {runs} in this file is not finite: see `--run {broken[0]}`."
    if noted := [f.rule for f in findings if f.rule in ("overfitting", "eval-regression")]:
        return f" See the note on {listing(noted)}."
    held_out = next((one for one in (facts.score, *facts.eval_losses) if len(one.finite) > 1), None)
    is_full = (
        held_out
        and held_out.direction > 0
        and held_out.finite.values.min() > 0.98 * (held_out.full_scale or math.inf)
    )
    if held_out and not (signal.is_held_out or is_full) and facts.trend(held_out).change >= 0:
        return f" But {held_out.name} shows no gain."
    if not any(map(is_held_out, facts.run.metrics)) and _may_be_rote(facts, signal):
        return " With nothing held out, that may be rote learning."
    if not (held_out or facts.run.is_trainers) and (key := _rebounding_term(facts)):
        return f" But {key} falls and then climbs. If it is held out, pass `--metric '{key}=eval_loss'`."
    return ""


def _may_be_rote(facts: Facts, signal: Signal) -> bool:
    """Whether the loss fell a long way over data that it had seen before."""
    # A notebook's full bar can give the planned epochs alone, of which the last may be a part.
    planned = (facts.run.state.num_train_epochs or 0) * (facts.progress.status == "finished")
    is_repeated = 2 < (facts.progress.epochs or planned) < STREAMING_EPOCHS
    if not (signal is facts.loss and facts.run.is_trainers and is_repeated and gain(facts, signal) > 1.2):
        return False
    first_pass = signal.values[facts.epochs_at(signal.steps) <= 1]
    return not len(first_pass) or mean(tail(first_pass, 0.2)) > 2 * facts.trend(signal).end.value


def _rebounding_term(facts: Facts) -> str | None:
    """A loss of no known split that moves as an overfit model's held-out loss does."""
    for name in filter(is_loss_term, facts.run.metrics):
        values = facts.run[name].finite.values
        if name == facts.loss.name or len(values) < 5:
            continue
        is_steady = mean(np.diff(values[values.argmin() :]) > 0) > 0.7
        if is_steady and 0 < values.min() < min(0.8 * values[0], values[-3:].min() / 1.5):
            return facts.run.logged_as.get(name, name)
    return None


def _what_to_log(facts: Facts, doubts: Sequence[str]) -> str:
    main = "reward" if facts.is_reinforcement else "training loss"
    rows = len(facts.main) or (not facts.is_reinforcement and len(facts.run.signal("loss").finite))
    # More rows of a loss that plainly fell would settle nothing.
    is_short = rows < _ENOUGH_ROWS and not (
        len(facts.main) > 1 and (improves(facts, facts.main) or lost_ground(facts))
    )
    is_short &= not (rows > 1 and facts.run.has_steps and facts.main.interval == 1)
    wanted = [f"the {main}" if not rows else f"the {main} more often"] * is_short
    names = [name for name in facts.run.metrics if TRAINING_WORDS & {*words(name)} or is_loss_term(name)]
    names = names or [name for name in facts.run.metrics if not (role_of(name) or "epoch" in name)]
    if names and not facts.run.is_trainers and not facts.run.signal("loss", "reward"):
        keys = listing([facts.run.logged_as.get(name, name) for name in names], last="or")
        return f"If {keys} is the training loss, say so with `--metric NAME=loss`."
    if not facts.from_start and rows:
        return "Give the log from its first step."
    if not facts.eval_losses and not facts.scores:
        wanted.append("a held-out loss or score")
    elif max(len(signal) for signal in (*facts.eval_losses, *facts.scores)) < 5:
        wanted.append("more evaluations, the first before training")
    elif improves(facts, facts.score):
        is_overconfident = "overfitting" in doubts
        wanted.append(
            "a score of calibration, if its probabilities matter"
            if is_overconfident
            else "evaluations on a larger held-out set"
        )
    else:
        wanted.append("an evaluation before training" if facts.scores else "a held-out score of the task")
    later = (
        "Let it run longer, and log"
        if is_too_soon(facts) and facts.progress.status == "unfinished"
        else "Log"
    )
    return f"{later} {', and '.join(wanted)}."
