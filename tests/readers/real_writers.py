"""Trains a tiny model under every tracker at once, offline. Run as: real_writers.py FOLDER."""

import os
import sys
from pathlib import Path

ROOT = Path(sys.argv[1])
os.chdir(ROOT)
os.environ |= {
    "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1",
    "WANDB_MODE": "offline", "WANDB_DIR": str(ROOT), "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true",
    "WANDB_CONFIG_DIR": str(ROOT / ".config"), "WANDB_CACHE_DIR": str(ROOT / ".cache"),
    "MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true",
    "TRACKIO_DIR": str(ROOT / "trackio"),
}  # fmt: skip


def trainer(folder, trackers, seed=0, **changes):
    from lab.benches import Bench

    arguments = {
        "max_steps": 60,
        "warmup_steps": 6,
        "logging_steps": 2,
        "eval_steps": 20,
        "report_to": trackers,
    }
    arguments |= {"run_name": folder, **changes}
    return Bench(ROOT / folder, ROOT, seed, arguments).supervised()


def trackers():
    import mlflow
    import wandb

    os.environ["MLFLOW_TRACKING_URI"] = (ROOT / "mlruns").as_uri()
    whole = trainer("whole", ["tensorboard", "wandb", "mlflow", "trackio"])
    whole.train()
    whole.save_state()
    wandb.finish()
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{ROOT}/mlflow.db"
    mlflow.end_run()
    mlflow.set_tracking_uri(os.environ["MLFLOW_TRACKING_URI"])
    for name, seed in (("other", 1), ("again", 0)):
        trainer(name, ["mlflow", "trackio"], seed).train()
        mlflow.end_run()


def restarted():
    """It dies at step 35, is resumed from step 20, and dies again at step 51."""
    from lab.benches import with_loss

    for last, checkpoint in ((35, None), (51, True)):
        dying = trainer("restarted", ["tensorboard"], save_strategy="steps", save_steps=20)
        try:
            with_loss(dying, range(last, 99), lambda _: 1 / 0).train(resume_from_checkpoint=checkpoint)
        except ZeroDivisionError:
            continue


def lightning():
    import pytorch_lightning as pl
    import torch

    class Line(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def loss(self, x):
            return (self.layer(x)[:, 0] - x.sum(dim=1)).square().mean()

        def training_step(self, x):
            self.log("train_loss", loss := self.loss(x))
            return loss

        def validation_step(self, x):
            self.log("val_loss", self.loss(x))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.02)
            decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 120)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}

    pl.seed_everything(0)
    batches = torch.utils.data.DataLoader(torch.randn(640, 4), 16)
    pl.Trainer(
        max_epochs=3, log_every_n_steps=4, logger=pl.loggers.CSVLogger(ROOT), accelerator="cpu",
        callbacks=[pl.callbacks.LearningRateMonitor()], enable_checkpointing=False, enable_progress_bar=False,
    ).fit(Line(), batches, batches)  # fmt: skip


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
    trackers()
    restarted()
    lightning()
