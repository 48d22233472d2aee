"""nanoGPT and its kin: build-nanogpt, llm.c, modded-nanogpt and nanochat."""

from runlore.engines.engine import Engine

NANOGPT = Engine(
    "nanogpt",
    "a loop like nanoGPT's",
    signs=[
        r"iter #: loss \S+, time #ms",
        r"step #: train loss \S+, val loss",
        r"^(?:trl|lrm|step_avg|tok/sec|hella)$",
        r"\(\S+z\)\| norm",
        r"^line step # \| train loss: \S+$",
    ],
    roles={"trl": "loss", "tel": "eval_loss", "Validation bpb": "eval_loss", "norm": "grad_norm"},
    settings={
        "learning_rate": "`learning_rate`",
        "warmup_steps": "`warmup_iters`",
        "max_steps": "`max_iters`",
        "schedule_steps": "`lr_decay_iters`",
        "max_grad_norm": "`grad_clip`",
        "bf16": '`dtype="bfloat16"`',
        "per_device_train_batch_size": "`batch_size`",
        "gradient_accumulation_steps": "`gradient_accumulation_steps`",
        "resume_from_checkpoint": '`init_from="resume"`',
    },
    lines={r"^(#) (train|val) (#|nan)$": r"step \1 | \2 loss: \3", r"^s:(#) (?=trl|tel)": r"step:\1 "},
    planned_steps=r"^(?:Overriding: )?max_iters = (\d+)",
)
