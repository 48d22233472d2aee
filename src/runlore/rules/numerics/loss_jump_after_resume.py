from runlore import outcomes
from runlore.detect.step import rise_after
from runlore.rules._base import DESCENDING, WORSE, Facts, Findings, found, require_rows, rule
from runlore.stats import head, mean, median
from runlore.words import number


@rule(DESCENDING, needs=["loss"], explains=[WORSE, "unshuffled-data"], abrupt=True, seen=False)
def loss_jump_after_resume(facts: Facts, *, min_score: float = 5, min_rise: float = 0.15) -> Findings:
    """The loss is higher after a resume than before it.

    Signature: The rows just after a resume lie `min_rise` and `min_score` noise widths above those before.
    Where no resume is known, a jump back to the starting loss right after a saved step counts too, if the
    loss then falls again.
    Causes:
    - Weights or adapter were not restored. If so, the loss is back at its starting value.
    - The optimiser's state is missing, as with `save_only_model`; or the data order or batch size changed.
    Fix: Build the model as in the first launch, then pass `resume_from_checkpoint` to `trainer.train` with
    the same arguments and number of devices.
    Harmless: A change within the noise.
    """
    loss, save = facts.loss, facts.run.state.save_steps
    require_rows(len(loss), 6, loss.name)
    start, steps = mean(head(loss.values, 0.005)), facts.resumes
    # With a save every few rows, any spike would follow one.
    if not steps and save and save >= 10 * loss.interval:
        steps = loss.steps[:-1][(loss.steps[:-1] % save == 0) & (loss.values[1:] > 1.25 * loss.values[:-1])][
            :100
        ].tolist()
    for step in steps:
        if not (rise := rise_after(loss, step, min_rise, min_score)):
            continue
        (level, raised), after, is_known = rise, loss.between(step + 1), step in facts.resumes
        is_reset = bool(
            facts.from_start
            and level < 0.8 * start
            and 0.8 * start + 0.2 * level < after.values[0] < 1.25 * start
        )
        if is_known or (
            is_reset and median(after.values[:3]) > 1.25 * level and outcomes.improves(facts, loss, step + 1)
        ):
            where = (
                f"the resume at {facts.at(step)}"
                if is_known
                else f"{facts.at(step)}, where a resume may have begun,"
            )
            yield found(
                "error" if is_reset and is_known else "warning",
                f"After {where} the loss goes from {number(level)} to "
                f"{number(raised)}{', back to where the run began' * is_reset}.",
                spans=[after[:3].span()],
                holds=[is_reset, None],
                step=step,
                before=level,
                after=raised,
                back_at_start=is_reset,
            )
