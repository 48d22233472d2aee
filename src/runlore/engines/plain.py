"""Any other loop. Its options are unknown, so advice is in PyTorch's words."""

from runlore.engines.engine import Engine

PLAIN = Engine(
    "plain",
    settings={
        "learning_rate": "the learning rate",
        "warmup_steps": "the warmup steps",
        "max_steps": "the number of steps",
        "num_train_epochs": "the number of epochs",
        "schedule_steps": "the schedule's length",
        "max_grad_norm": "gradient clipping",
        "bf16": "`torch.autocast(dtype=torch.bfloat16)`",
        "per_device_train_batch_size": "the batch size",
        "gradient_accumulation_steps": "gradient accumulation",
        "per_device_eval_batch_size": "the evaluation's batch size",
        "gradient_checkpointing": "activation checkpointing",
        "dataloader_num_workers": "the loader's `num_workers`",
        "dataloader_drop_last": "the loader's `drop_last`",
        "ddp_timeout": "the process group's `timeout`",
        "save_total_limit": "a limit on their number",
        "resume_from_checkpoint": "the optimiser's and the scheduler's saved state",
        "max_length": "the length limit",
        "max_completion_length": "the length limit of responses",
        "beta": "the KL penalty",
        "kl_coef": "the KL penalty",
        "temperature": "temperature",
    },
    lines={
        # As PyTorch's first tutorial prints it, and as boosted trees do.
        r"^\[ *(#), +(#)\](?= [A-Za-z])": r"epoch \1, batch \2,",
        r"^\[(#/#)\] ?\[(#/#)\]": r"epoch \1, batch \2,",
        r"^\[(#)\]\s+(?=[\w-]*(?:loss|auc|rmse|error))": r"epoch \1, ",
        # A tensor that was printed alone. Its graph can show that it is a loss.
        r"^(#),? (?=tensor\(.*grad_fn=<\w*(?:Loss|Entropy))": r"step \1, ",
        r"(?:^|(?<=#, ))tensor\(\[?(-?#|nan|inf)\.?\]?(?:, device=[^,]*)?, grad_fn=<\w*(?:Loss"
        r"|Entropy)\w*>\)$": r"loss: \1",
        r"^tensor\(\[?(-?#|nan|inf)\.?\]?(?:, [^()]*)?\)$": r"\1",
        # Chinese, in which many loops print.
        "\u8bad\u7ec3\u96c6?": " train ",
        "\u9a8c\u8bc1\u96c6?": " val ",
        "\u6d4b\u8bd5\u96c6?": " test ",
        " ?(?:\u5e73\u5747)?\u635f\u5931\u503c?": " loss",
        " ?(?:\u51c6\u786e\u7387|\u6b63\u786e\u7387)": " accuracy",
        "\u5b66\u4e60\u7387": " lr",
        "\u7b2c ?(#) ?(?:\u8f6e|\u4e2a?epoch)": r" epoch \1, ",
    },
    ends=r"(?i:\b(?:early stop(?:ping|ped)?(?: triggered| at\b|[.!]*$)|end of training|finished training"
    r"|training (?:is )?(?:complete|finished)|improve.{0,80}\bstopping(?: early| training)?[.!]*$))|^Done!$",
)
