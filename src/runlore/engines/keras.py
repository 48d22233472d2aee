"""Keras: its console, CSVLogger's table, and a history saved as JSON."""

from runlore.engines.engine import Engine

KERAS = Engine(
    "keras",
    "Keras",
    signs=[
        r"#(?:s|ms|us|\u00b5s)/(?:step|sample|epoch) +-? ?\w+: ",
        r"(?:#/# \[[=>.]+\]|^line (?:#/#)?) ?- (?:ETA: \S+|#s) - \w+: ",
        (r"^(?-i:loss)$", r"^(?-i:val_loss)$", r"\A(?![\s\S]*^(?:step|iter\w*|line .*)$)"),
    ],
    package="keras/",
    settings={
        "learning_rate": "the optimiser's `learning_rate`",
        "warmup_steps": "`CosineDecay(warmup_steps=...)`",
        "num_train_epochs": "`epochs`",
        "max_grad_norm": "`clipnorm`",
        "bf16": '`keras.mixed_precision.set_global_policy("mixed_bfloat16")`',
        "per_device_train_batch_size": "`batch_size`",
        "gradient_accumulation_steps": "the optimiser's `gradient_accumulation_steps`",
        "per_device_eval_batch_size": "`validation_batch_size`",
        "load_best_model_at_end": "`EarlyStopping(restore_best_weights=True)`",
        "resume_from_checkpoint": "`BackupAndRestore`",
    },
    ends=r"Epoch \d+: early stopping",
    running_means=True,
)
