from runlore.rules._base import EVERY_OBJECTIVE, Do, Facts, Findings, Set, found, rule
from runlore.words import number


@rule(EVERY_OBJECTIVE, needs=["learning_rate"], trainer_only=True, seen=False)
def lr_never_decays(facts: Facts) -> Findings:
    """A decaying schedule was asked for, and the learning rate stays flat.

    Signature: The learning rate is flat after warmup, though the arguments beside the log name a decaying
    type. With no arguments, the logarithmic warmup of DeepSpeed's WarmupLR gets a note.
    Causes:
    - A `scheduler` block in the DeepSpeed file overrides `lr_scheduler_type`. If so, the warmup is
      logarithmic.
    - A scheduler passed to the Trainer in `optimizers`, which overrides it too.
    Fix: Delete the `scheduler` block from the DeepSpeed file, or the scheduler passed to the Trainer.
    Harmless: An intended constant rate, and warmup-stable-decay before its decay.
    """
    schedule, asked = facts.rates.schedule, facts.run.given.get("lr_scheduler_type")
    flat = facts.run.signal("learning_rate").between(facts.warmup_end + 1)
    if not schedule or schedule.kind not in ("constant", "WarmupLR") or len(flat) < 3:
        return
    message = f"The learning rate stays at {number(schedule.peak)} from {facts.at(flat.steps[0])} on"
    if asked and asked.value.startswith(("linear", "polynomial", "cosine", "inverse_sqrt")):
        yield found(
            "warning",
            f"{message}, though {asked.file} asks for a {asked.value} schedule.",
            Do(lr_never_decays.page.fix),
            Set("lr_scheduler_type", asked.value),
            spans=[flat.span()],
            holds=[schedule.kind == "WarmupLR" or None, None],
            asked=asked.value,
        )
    elif not asked and schedule.kind == "WarmupLR":
        advice = Do("If you wanted a decay, delete the `scheduler` block from the DeepSpeed file.")
        yield found(
            "note",
            f"{message}: this is DeepSpeed's WarmupLR, which overrides any `lr_scheduler_type`.",
            advice,
            spans=[flat.span()],
        )
