from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died, shows


@crash_rule
def index_out_of_range(facts: Facts) -> Findings:
    """A token id or a label lies outside its table.

    Signature: A CUDA assertion on an index or a class, "device-side assert triggered", or the same on the
    CPU.
    Causes:
    - Tokens were added without resizing the embedding, or a sample is longer than the position table. If so,
      the failing index is an embedding's.
    - Labels count from 1, or there are more classes than outputs. If so, the failing index is a target.
    Fix: Compare the largest id and label with the tables' sizes.
    Harmless: The advice on CUDA_LAUNCH_BLOCKING under the error names no cause.
    """
    is_token = shows(facts, "srcIndex|out of range in self")
    is_label = shows(facts, r"n_classes|Target -?\d+ is|label value")
    yield died(
        facts,
        "used an index out of range",
        *[Do("Compare the largest token id and position with the embeddings' sizes, and resize them.")]
        * (not is_label),
        *[Do("Check that every label lies from 0 to one below the number of outputs.")] * (not is_token),
        *[Do("Run that batch on the CPU: a GPU reports errors late, at an innocent line.")]
        * shows(facts, "(?i)cuda"),
        holds=(is_token or (False if is_label else None), is_label or (False if is_token else None)),
    )
