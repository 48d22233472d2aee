"""Train a tiny model with Lightning, Keras and Stable-Baselines3, and keep all that each one logs.

    python scripts/make_engine_logs.py FOLDER [ENGINE ...]

FOLDER/ENGINE gets the engine's own files, its output as console.log, and .truth.json: the values that the
engine held in memory.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

EPOCHS = 8


def points(count: int, seed: int):
    """Two classes, apart by the sign of a sum."""
    import numpy as np

    inputs = np.random.default_rng(seed).normal(size=(count, 8)).astype("float32")
    return inputs, (inputs[:, :3].sum(axis=1) > 0).astype("int64")


def lightning() -> dict:
    import pytorch_lightning as pl
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    truth = {"loss": [], "eval_loss": []}

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 2)

        def training_step(self, batch):
            loss = torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
            self.log("train_loss", loss, prog_bar=True, on_step=True, on_epoch=True)
            truth["loss"].append(loss.item())
            return loss

        def validation_step(self, batch):
            self.log(
                "val_loss", torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1]), prog_bar=True
            )

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                truth["eval_loss"].append(self.trainer.callback_metrics["val_loss"].item())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    pl.seed_everything(0)
    loaders = [DataLoader(TensorDataset(*map(torch.tensor, points(n, n))), 32) for n in (320, 128)]
    callbacks = [pl.callbacks.LearningRateMonitor("step"), pl.callbacks.TQDMProgressBar()]
    logger = pl.loggers.CSVLogger(".")
    pl.Trainer(max_epochs=EPOCHS, log_every_n_steps=1, logger=logger, callbacks=callbacks).fit(
        Model(), *loaders
    )
    return truth


def keras() -> dict:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    import pandas

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2, activation="softmax")])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [keras.callbacks.CSVLogger("training.csv")]
    history = model.fit(
        *points(320, 0), epochs=EPOCHS, validation_data=points(128, 1), callbacks=callbacks
    ).history
    model.evaluate(*points(64, 2))
    Path("history.json").write_text(json.dumps(history))
    pandas.DataFrame(history).to_json("frame.json")
    return {"loss": history["loss"], "eval_loss": history["val_loss"]}


def stable_baselines3() -> dict:
    from stable_baselines3 import PPO
    from stable_baselines3.common.logger import KVWriter, configure

    truth = {"reward": [], "steps": []}

    class Witness(KVWriter):
        def write(self, values, *_):
            truth["reward"].append(float(values["rollout/ep_rew_mean"]))
            truth["steps"].append(int(values["time/total_timesteps"]))

    logger = configure(".", ["stdout", "csv", "json", "tensorboard"])
    logger.output_formats.append(Witness())
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=256, learning_rate=1e-3, seed=0, device="cpu")
    model.set_logger(logger)
    model.learn(256 * 16)
    return truth


ENGINES = {"lightning": lightning, "keras": keras, "stable-baselines3": stable_baselines3}


def make(engine: str, folder: Path) -> None:
    """In a process of its own, so that both of its streams reach the file as a job's would."""
    folder.mkdir(parents=True)
    with (folder / "console.log").open("w") as output:
        command = [sys.executable, Path(__file__).resolve(), "--inside", engine]
        subprocess.run(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT, check=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--inside":
        Path(".truth.json").write_text(json.dumps(ENGINES[sys.argv[2]]()))
    else:
        for name in sys.argv[2:] or ENGINES:
            make(name, Path(sys.argv[1], name))
