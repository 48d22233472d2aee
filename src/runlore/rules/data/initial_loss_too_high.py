from runlore import outcomes
from runlore.rules._base import SUPERVISED, Do, Facts, Findings, Unchecked, found, rule
from runlore.rules._settings import is_new_model
from runlore.words import number


@rule(SUPERVISED, needs=["loss", "token_accuracy"], explains=["not-learning"], trainer_only=True, seen=False)
def initial_loss_too_high(facts: Facts, *, min_loss: float = 5) -> Findings:
    """A language model starts far worse than a pretrained one should.

    Signature: In a log with token accuracy, the first loss is above `min_loss`. It is a warning if the loss
    is still above 0.7 of that (half, from a start above 8) a quarter into the plan, and a note if it comes
    down.
    Causes:
    - Labels are shifted twice, or padding counts as labels. If so, few tokens are right at first.
    - A missing BOS token, the wrong chat template, or new tokens whose embeddings are untrained.
    Fix: Decode a batch. Pass the input ids as labels, unshifted and with padding at -100, and use the model's
    own template.
    Harmless: Training from scratch, which starts at the logarithm of the vocabulary size, with no accuracy.
    """
    loss, accuracy = facts.loss, float(facts.run.signal("token_accuracy").values[0])
    if not facts.from_start or not len(loss):
        raise Unchecked("the log lacks the start of the run")
    first, last = float(loss.values[0]), facts.trend(loss).end.value
    # A new model has some accuracy already in a first row of many steps, and goes on to gain much more.
    gains = float(facts.run.signal("token_accuracy").values[-1]) > 3 * accuracy
    is_new = (
        first < 12.8 and last < 0.97 * first and gains and accuracy < (0.05 if loss.steps[0] <= 50 else 0.12)
    )
    is_new = is_new or (is_new_model(facts) and not (first > 9 and accuracy > 0.05))
    # Nor does a new model stay at the loss of word frequencies after several passes.
    is_stuck = last > 7 and (facts.progress.epochs or 0) >= 3
    if first > min_loss and (is_stuck or not is_new):
        stays = last > min_loss * (0.5 if first > 8 else 0.7) and not outcomes.is_too_soon(facts)
        yield found(
            "warning" if stays else "note",
            f"The loss starts at {number(first)} with token accuracy {number(accuracy, 2)}, where a "
            f"pretrained model's loss is 0.5 to 3, and ends near {number(last)}.",
            *(
                []
                if last > min_loss / 2
                else [Do("Nothing, if the model's output is good. If not, decode a batch with its labels.")]
            ),
            spans=[loss.span(0, -1 if stays else 0)],
            holds=[accuracy < 0.15 or None, None],
            doubt=last > min_loss / 2 or (first > 8 and accuracy < 0.15),
            first=first,
            last=last,
        )
