import re

from runlore.report import Action
from runlore.rules._base import Do, Facts, Findings, Set
from runlore.rules.crash._died import crash_rule, died, has_trained, shows


@crash_rule
def gpu_out_of_memory(facts: Facts) -> Findings:
    """The GPU ran out of memory.

    Signature: "CUDA out of memory", or the same from HIP, MPS or TensorFlow, after the last progress.
    Causes:
    - The weights alone do not fit. If so, it died while loading them.
    - The evaluation's batches or its kept outputs are too large. If so, it died while evaluating.
    - The memory is fragmented. If so, more is reserved but unallocated than was asked for.
    - Other processes share the GPU. If so, the error lists them.
    - A batch is too large, or one has longer samples than those before.
    Fix: Use a smaller batch with more accumulation, shorter samples, or activation checkpointing.
    Harmless: An error that a search for the batch size catches, after which training goes on.
    """
    line = facts.run.crash.line if facts.run.crash else ""
    is_loading = not has_trained(facts) and shows(facts, r"from_pretrained|load_state_dict|in _apply\b")
    is_evaluating = shows(
        facts, r"in (?:evaluation_loop|prediction_step|evaluate|validat\w+|_run_evaluate)\b"
    )
    asked, idle = (
        _bytes(r"allocate ([\d.]+) (\w+)", line),
        _bytes(r"([\d.]+) (\w+) is reserved by \w+ but unal", line),
    )
    is_fragmented = idle > max(asked, 2**30)
    is_shared = len(re.findall(r"Process \d+ has", line)) > ("Including non-PyTorch" not in line)
    if is_loading:
        advice: list[Action] = [Do("Load the weights in bf16 or quantised, or shard them across GPUs.")]
    elif is_evaluating:
        advice = [Do("Lower `per_device_eval_batch_size`, and evaluate without gradients.")]
        advice += [Do("Set `eval_accumulation_steps`, so that outputs leave the GPU.")]
    else:
        advice = _smaller_batches(facts)
    advice += [Do("Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")] * is_fragmented
    advice += [Do("End the other processes on that GPU.")] * is_shared
    holds = (is_loading, is_evaluating, is_fragmented, is_shared, not (is_loading or is_evaluating))
    yield died(facts, "ran out of GPU memory", *advice, holds=holds)


def _bytes(pattern: str, line: str) -> float:
    found = re.search(pattern.replace(r"[\d.]+", r"\d+(?:\.\d+)?"), line)
    return float(found[1]) * {"GiB": 2**30, "MiB": 2**20}.get(found[2], 1) if found else 0


def _smaller_batches(facts: Facts) -> list[Action]:
    names = ("per_device_train_batch_size", "gradient_accumulation_steps")
    size, steps = (int(facts.setting(name) or 0) for name in names)
    if size and steps and not size % 2:
        return [Set(names[0], size // 2), Set(names[1], 2 * steps)]
    return [
        *[Do("Halve `per_device_train_batch_size`."), Do("Double `gradient_accumulation_steps`.")]
        * (size != 1),
        Do("If a batch of one is too much, turn on `gradient_checkpointing` or lower `max_length`."),
    ]
