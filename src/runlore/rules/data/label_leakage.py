import math

from runlore import outcomes
from runlore.rules._base import SUPERVISED, Facts, Findings, found, require_rows, rule
from runlore.stats import final_stretch, median, running_median
from runlore.words import number, percent


@rule(SUPERVISED, needs=["loss"], explains=["train-eval-gap"], trainer_only=True, seen=False)
def label_leakage(facts: Facts, *, max_loss: float = 0.05) -> Findings:
    """The model predicts unseen data almost perfectly at once, so it may be seeing its targets.

    Signature: Within the first third of the first epoch the loss falls from three times `max_loss` to below
    it, and stays. It is a warning if that takes 30 steps or fewer (50 from a loss above 1.5) and it goes on
    to a fifth of that, or if a language model began no better than a blind guess, or gets every token right
    and is trained for further epochs. Otherwise it is a note. With no evaluation, a fall from above 3 to a
    fiftieth of `max_loss` at any point of the first epoch is a warning too.
    Causes:
    - The answer is in the input, or a broken causal mask lets the model see it.
    - Duplicated rows, or padding counted as labels.
    Fix: Decode a batch with its labels, and try the model on an input that you wrote yourself.
    Harmless: Short, fixed answers or an easy task, which a model does learn that fast.
    """
    loss = facts.run.signal("loss").finite
    require_rows(len(loss), 5, "loss")
    onset = final_stretch(running_median(loss.values, 3) < max_loss)
    onset = max(onset, int((loss.values < max_loss).argmax()))
    # Zeros after an ordinary loss stand for NaN.
    if (
        len(loss) - onset < 3
        or not facts.from_start
        or loss.values[0] < 3 * max_loss
        or not loss.values[onset:].any()
        or loss.values.min() < -max_loss / 10
    ):
        return
    step, epoch = int(loss.steps[onset]), float(facts.epochs_at(loss.steps[onset : onset + 1])[0])
    accuracy = median(facts.run.signal("token_accuracy").finite.between(step).values)
    length = facts.progress.planned_steps or facts.run.last_step
    is_perfect = median(loss.values[onset : onset + max(5, len(loss) // 5)]) < max_loss / 5
    is_early = epoch <= 0.12 or step <= (0.12 if math.isnan(epoch) else 0.08 * (loss.values[0] > 2)) * length
    is_odd = is_perfect and is_early and not facts.scores
    few = min(50 if loss.values[0] > 1.5 else 30, max(0.05 * length, 3 * loss.interval))
    is_at_once = facts.run.has_steps and step <= few and not outcomes.improves(facts, facts.score)
    # Sparse rows hide when it fell, but not that it was all but gone by the second.
    is_at_once |= is_odd and onset == 1 and loss.values[1] < loss.values[0] / 1000
    # No row is seen twice in one epoch, and real text is never foreseen in full.
    is_one_pass = facts.run.state.num_train_epochs == 1 and math.isnan(epoch)
    unseen = loss.values if is_one_pass else loss.values[facts.epochs_at(loss.steps) <= 1]
    is_foreseen = (
        len(unseen) > 3
        and unseen[0] > 3
        and unseen[-3:].max() < max_loss / 50
        and not (facts.scores or facts.eval_losses)
    )
    if is_foreseen or (
        (epoch < 1 / 3 or (math.isnan(epoch) and step <= 0.1 * length))
        and (accuracy > 0.98 or is_at_once or is_odd)
    ):
        # Whether or not it leaks, every later epoch had nothing to teach.
        is_spent = accuracy > 0.9999 and (facts.progress.epochs or 0) > 1.5
        yield found(
            "warning"
            if is_foreseen or (is_perfect and (is_at_once or is_spent)) or loss.values[0] > 8
            else "note",
            f"The loss falls from {number(loss.values[0])} to under {number(max_loss)} by {facts.at(step)}"
            f"{f', {percent(epoch)} into the first epoch' if epoch > 0 else ''}. Is the task that easy, "
            "or can the model see the answers?",
            spans=[loss.span(onset)],
            doubt=bool(is_at_once or is_odd) and not outcomes.improves(facts, facts.score),
            epoch=epoch,
            token_accuracy=accuracy,
        )
