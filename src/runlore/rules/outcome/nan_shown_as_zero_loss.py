import numpy as np

from runlore.detect.non_finite import non_finite
from runlore.roles import is_loss_term
from runlore.rules._base import (
    ANY_OUTCOME,
    BROKE,
    EVERY_OBJECTIVE,
    RECOVER,
    Do,
    Facts,
    Findings,
    Scale,
    Unchecked,
    found,
    rule,
)
from runlore.rules._settings import bf16
from runlore.rules._spans import last_good, step_before
from runlore.stats import final_stretch, median
from runlore.words import count, number

# Rounded to four decimals, a loss can slide to 0.0, but not from this high in one row.
_ORDINARY_LOSS = 0.01


@rule(
    EVERY_OBJECTIVE,
    shows=BROKE,
    explains=[*ANY_OUTCOME, "index-out-of-range", "collective-timeout", "run-ended-early"],
    abrupt=True,
    mended_by_rollback=True,
    seen=True,
)
def nan_shown_as_zero_loss(facts: Facts, *, min_rows: float = 3) -> Findings:
    """The weights became NaN. By default the Trainer logs that as a loss of 0.0.

    Signature: The loss is 0.0 or NaN to the end of the log, beside a NaN `grad_norm` or `eval_loss`. Without
    those, it must drop to 0.0 from an ordinary value and stay for `min_rows` rows. Or the job died of a NaN.
    Causes:
    - fp16 overflow, as in a model pretrained in bf16. If so, the run is in fp16.
    - Too high a learning rate. If so, the loss or the gradient norm grew beforehand.
    - No token carries a label, as when truncation cuts off the answers.
    - A bad example, or a division by zero in the model or the loss.
    Fix: Restart from before the onset in bf16, and with the guard to skip a bad batch.
    Harmless: A gradual slide to 0.0, or GRPO's zero loss, both with a finite `grad_norm`.
    """
    loss, norm = facts.run.signal("loss"), facts.run.signal("grad_norm")
    if not non_finite(loss)[-1:].any() and (sign := _elsewhere(facts)):
        yield found("error", sign, *bf16(facts), Scale("learning_rate", 1 / 3), RECOVER)
        return
    if not len(loss):
        raise Unchecked("no loss")
    onset = final_stretch((loss.values == 0) | non_finite(loss))
    norms = norm.between(loss.steps[min(onset, len(loss) - 1)])
    if (broke := final_stretch(non_finite(norms))) < len(norms) and np.isfinite(norms.values[0]):
        # A loss that was rightly zero (GRPO's) died only when its gradients did.
        onset = max(onset, int(loss.steps.searchsorted(norms.steps[broke])))
    # With the Trainer's filter off, a batch without labels shows as NaN beside a norm of 0.
    if not len(dead := loss[onset:]) or (
        not onset and len(norms) and not norms.values.any() and facts.run.is_trainers
    ):
        return
    if len(dead) == 1 and non_finite(loss[:onset]).any():
        # It has come back before.
        return
    witnesses = [norm] if len(norm.between(dead.steps[0])) else facts.eval_losses
    proof = next(
        (
            f"{s.name} is {number(s.values[-1])} there"
            for s in witnesses
            if non_finite(s.between(dead.steps[0]))[-1:].any()
        ),
        None,
    )
    proof = proof or (None if np.isfinite(dead.values[-1]) else "Nothing finite follows")
    # A loss that really reached zero leaves small gradients that still vary.
    late, earlier = norms.finite.values[-20:], norm.finite.between(0, step_before(loss, onset)).values
    converged = len(set(late.tolist())) > 1 and not median(late) > 0.1 * median(earlier)
    # So does it leave a small held-out loss.
    held_out = next((one.finite.between(dead.steps[0]).values for one in facts.eval_losses), late[:0])
    converged |= len(set(held_out.tolist())) > 1 and bool(held_out.max() < 0.1 * loss.values[0])
    before = loss[max(0, onset - 3) : onset].finite.values
    sudden = len(before) and min(5 * before[-1], median(before)) > _ORDINARY_LOSS
    # In reinforcement learning, a rightly zero loss beside an overflow or two is fp16 finding its scale.
    # A paste of a few lines is made to show its last one.
    least = (
        1
        if facts.run.source.format == "console" and len(loss) < 5 and min(before, default=0) > 0.5
        else min_rows
    )
    least = 2 if len(norms) and not (onset or norms.values.any() or facts.run.is_trainers) else least
    is_short = len(dead) < least and np.isfinite(dead.values).all()
    # The Trainer's loss of 0 from the first row has a rule of its own.
    sudden = sudden or not (onset or facts.run.is_trainers)
    if (
        (not proof or is_short)
        if facts.is_reinforcement
        else (not proof and (converged or not sudden or is_short))
    ):
        return
    grew = any(len(v) > 3 and v[-2:].max() > 3 * median(v[-30:]) for v in (earlier, facts.loss.values))
    good, known = last_good(facts, loss, onset), norm.between(0, step_before(loss, onset))
    # The last row before the onset still averages good steps, though its own may have been the fatal one.
    good = step_before(known, final_stretch(non_finite(known))) if len(known) and good else good
    yield found(
        "error" if len(dead) > 1 else "warning",
        f"The loss is {'exactly 0.0' if np.isfinite(dead.values[-1]) else number(dead.values[-1])} from "
        f"{facts.at(dead.steps[0])} on "
        f"({count(len(dead), 'row')}){f', after {number(loss.values[onset - 1])}' if onset else ''}. "
        + (
            f"{proof}: those steps taught the model nothing, or ruined it."
            if proof
            else "That is how the Trainer logs NaN."
            if facts.run.is_trainers
            else "A real loss is not, unless the labels leak or there are none."
        ),
        *bf16(facts),
        *[Scale("learning_rate", 1 / 3)] * bool(grew or (onset and not facts.run.is_trainers)),
        *[Do("Look for NaN in the inputs, and for a logarithm of 0 or a division by 0.")]
        * (not facts.run.is_trainers),
        RECOVER
        if good != 0
        else Do("Check that a batch has labels, and run it in fp32 to find the first NaN."),
        spans=[dead.span()],
        holds=[
            facts.recipe["fp16"].value if "fp16" in facts.recipe else None if bf16(facts) else False,
            grew or (None if onset else False),
            False if onset or not facts.run.is_trainers else None,
            None,
        ],
        good_until=good,
        first_step=dead.span()[0],
        rows=len(dead),
        loss_before=loss.values[onset - 1] if onset else None,
    )


def _elsewhere(facts: Facts) -> str | None:
    """An error that names it, or a term of a loss that has no total."""
    run = facts.run
    if run.crash and run.crash.rule == "not-finite":
        return f"The job stopped at a value that is not finite: {run.crash.line}"
    is_unnamed = not run.is_trainers and not run.signal(
        "reward", "eval_loss", "score", "accuracy", "grad_norm"
    )
    for name in (
        name for name in run.metrics if "loss" not in run.roles and (is_unnamed or is_loss_term(name))
    ):
        if (onset := final_stretch(non_finite(term := run[name]))) < len(term):
            return f"{name} is {number(term.values[-1])} from {facts.at(term.steps[onset])} on."
    return None
