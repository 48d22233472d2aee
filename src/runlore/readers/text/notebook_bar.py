"""The bar above a notebook's table, as in "[200/900 01:00 < 03:30, Epoch 1.1/5]". It alone has the plan."""

from dataclasses import replace

from runlore.readers.clocks import TOTAL_EPOCHS
from runlore.readers.limits import MAX_STEP
from runlore.readers.text.pairs import EPOCH, is_metric
from runlore.readers.text.scanner import Block
from runlore.readers.text.shapes import DONE, TOTAL
from runlore.run import Run
from runlore.series import Series

_KEYS = (DONE, TOTAL, EPOCH, TOTAL_EPOCHS)


def is_notebook_bar(block: Block) -> bool:
    return block.values.keys() >= {*_KEYS} and not any(map(is_metric, block.values))


def with_notebook_bar(run: Run, bars: list[Block], start: int, first_row: int) -> Run:
    """By the last of these bars from line `start` to the table's first row."""
    above = [own for bar in bars if (own := bar.between(start, first_row))]
    if not above:
        return run
    nearest = max(above, key=lambda bar: bar.lines[-1])
    done, total, epoch, epochs = (float(nearest.values[key][-1]) for key in _KEYS)
    if not (1 <= done <= total <= MAX_STEP and 0 <= epoch <= epochs):
        return run
    # When training ends the bar drops the epoch's fraction: "Epoch 1/2" is anything from 1 to nearly 2.
    is_full, reached = done == total, done / total * epochs
    # A live bar is a step ahead of its epoch.
    slack = 0.02 + 1.5 * epochs / total
    is_stopped = not is_full and not epoch % 1 and epoch + slack < reached < epoch + 1
    # Under `max_steps` a live bar can show "Epoch 0.00" for long. Early stopping needs an evaluation.
    is_stopped &= bool(run.signal("eval_loss", "score"))
    if is_stopped:
        run, epoch = replace(run, state=replace(run.state, has_ended=True)), round(reached, 2)
    if run.counts_epochs:
        # The last row is then of the last epoch, whole or not.
        epoch = min(epoch + 1, epochs) if is_full else epoch
        state = replace(run.state, epoch=epoch, num_train_epochs=epoch if is_full else epochs)
        return replace(run, state=state)
    if not run.has_steps or run.last_step > done:
        return run
    is_known = epoch > 0 and (epoch % 1 or abs(epoch - reached) < (0.02 if is_full else slack))
    state = replace(run.state, max_steps=int(total), global_step=int(done), epoch=epoch if is_known else None)
    state = replace(state, num_train_epochs=state.num_train_epochs or epochs or None)
    steps = max(run.metrics.values(), key=len).steps
    passes = {EPOCH: Series(steps, (steps * epoch / done).round(4))} if is_known else {}
    return replace(run, state=state, metrics=passes | dict(run.metrics))
