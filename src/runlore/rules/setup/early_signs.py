"""How the faults of rules that read a log show before training. Each function has its rule's name."""

from runlore.rules._base import Do, Findings, found
from runlore.rules.setup._setup import Setup
from runlore.words import number

_SMALL_MODEL, _TOY_MODEL, _FAR_OFF = 10_000_000, 10_000, 60


def all_labels_masked(setup: Setup) -> Findings:
    empty = [one for one in setup.examples if not one.trained]
    is_all = len(empty) == len(setup.examples)
    # A short row may well have no token masked out for it to guess.
    if empty and (is_all or (2 * len(empty) > len(setup.examples) and setup.kind != "masked")):
        yield found(
            "error" if is_all else "warning",
            f"{setup.of_rows(empty)} have no trained token.",
            Do(
                "Raise `max_length` if the prompts fill it. Else check that the answer's marker is found "
                "in the tokens."
            ),
            example=setup.shown(empty[0]),
            share=len(empty) / len(setup.examples),
        )


def index_out_of_range(setup: Setup) -> Findings:
    fixes = {
        "token": "Call `model.resize_token_embeddings(len(tokenizer))`, or use the model's own tokenizer.",
        "label": "Number the classes from 0, and pass their number as `num_labels`.",
        "position": "Truncate the rows to the model's length.",
    }
    for what, (low, high, size) in setup.indices.items():
        if low < 0 or high >= size:
            message = (
                f"A batch holds the {what} {low if low < 0 else high:,}, but the model has only 0 to "
                f"{size - 1:,}."
            )
            yield found("error", message, Do(fixes[what]))
            return


def unshuffled_data(setup: Setup) -> Findings:
    if setup.is_in_order and len(setup.classes) >= 64 and len({*setup.classes}) == 1 < setup.class_count:
        yield found(
            "warning",
            f"The rows are read in order, and the first {len(setup.classes):,} are all of class "
            f"{setup.classes[0]}.",
            Do("Shuffle them before they become a stream: `dataset.shuffle(seed=0)`."),
        )


def learning_rate_unusual(setup: Setup) -> Findings:
    size, rate = sum(weight.size for weight in setup.weights), setup.learning_rate
    if (
        "adam" not in setup.optimiser.lower()
        or size < _TOY_MODEL
        or setup.adapter not in ("", "LORA")
        or not rate
    ):
        return
    if setup.kind in ("preference", "reinforcement"):
        kind, low, high = f"{setup.kind} training", 5e-7, 2e-4 if setup.adapter else 5e-6
    elif setup.adapter:
        kind, low, high = "LoRA", 2e-4, 2e-4
    else:
        kind, low, high = (
            ("fine-tuning", 2e-5, 5e-5) if setup.is_pretrained else ("training from scratch", 3e-4, 1e-3)
        )
    high = max(high, 1e-3) if size < _SMALL_MODEL else high
    if not low / _FAR_OFF < rate < _FAR_OFF * high:
        usual = high if rate > high else low
        yield found(
            "warning",
            f"The learning rate of {number(rate)} is {number(max(rate / usual, usual / rate), 2)} times "
            f"{'above' if rate > usual else 'below'} the usual for {kind} with Adam.",
            Do(f"Set `learning_rate={number(usual)}`."),
            learning_rate=rate,
            usual=usual,
        )


EARLY_SIGNS = (index_out_of_range, all_labels_masked, unshuffled_data, learning_rate_unusual)
