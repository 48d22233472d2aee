"""`runlore train`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runlore.cli.shared import exit_if_reached, fail_on_option, screen, show
from runlore.errors import RunloreError
from runlore.extras import require
from runlore.words import number

if TYPE_CHECKING:
    from runlore.report import Finding, Severity
    from runlore.train.frame import Outcome

TRAINING_MODULES = (
    "torch",
    "transformers",
    "trl",
    "peft",
    "accelerate",
    "datasets",
    "pydantic",
    "gymnasium",
    "PIL",
)
_EXIT_STATUS_OF_SIGNALS = 128


@click.command(short_help="Train a model, or rerun the recipe of a log.")
@click.argument("kind", type=click.Choice(["pretrain", "sft", "ppo", "grpo", "world-action"]))
@click.option(
    "--output-dir",
    type=click.Path(path_type=Path),
    help="Where the model, checkpoints and log go.",
)
@click.option(
    "--preset",
    type=click.Choice(["tiny", "screens", "metaworld"]),
    help="A small new model on built-in data. On a CPU tiny takes minutes, the others up to half an hour.",
)
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    help="A YAML configuration, or what `runlore recipe` printed.",
)
@click.option("--like", metavar="LOG", help="Take the schedule, batch and logging interval from this log.")
@click.option("--fix", is_flag=True, help="With --like, apply the advice of the log's findings.")
@click.option("--model", metavar="NAME", help="A Hub model or a local folder.")
@click.option(
    "--data",
    multiple=True,
    metavar="PATH",
    help="A training file, folder, pattern or LeRobot data set. May be repeated.",
)
@click.option("--set", "settings", multiple=True, metavar="SECTION.KEY=VALUE", help="Change one setting.")
@click.option(
    "--stop-after",
    type=click.IntRange(min=1),
    metavar="STEPS",
    help="End at this step, keeping the schedule.",
)
@click.option("--resume", is_flag=True, help="Go on from the last whole checkpoint in the output folder.")
@click.option("--overwrite", is_flag=True, help="Replace the run that is in the output folder.")
@click.option("--check", is_flag=True, help="Run only the preflight, and write nothing.")
@fail_on_option
def train(
    output_dir: Path | None,
    stop_after: int | None,
    resume: bool,
    overwrite: bool,
    check: bool,
    fail_on: "Severity | None",
    **asked: Any,
) -> None:
    """Pre-train, fine-tune, run PPO or GRPO, or train a world-action model.

    Settings come from the preset, then the configuration, then the log, then the other flags.

    \b
    Examples:
      runlore train sft --preset tiny --output-dir out
      runlore train sft --model HuggingFaceTB/SmolLM2-135M-Instruct \\
          --data chats.jsonl --set model.lora.r=8 --output-dir out
      runlore train pretrain --config mine.yaml --like bad-run --fix --output-dir out
    """
    if not (output_dir or check):
        raise click.UsageError("Missing option '--output-dir'.")
    require("training", "train", *TRAINING_MODULES)
    if check or not output_dir:
        exit_if_reached(_checked(asked), fail_on)
        return
    from runlore.train.plan import is_finished, plan
    from runlore.train.settings import Request

    try:
        config = plan(Request(**asked, suited=_suited), output_dir, say, resume=resume, overwrite=overwrite)
        if resume and is_finished(output_dir):
            say(f"The run in {output_dir} is already finished.")
            return
        from runlore.train import frame

        outcome = frame.train(
            config, output_dir, say, resume=resume, overwrite=overwrite, stop_after=stop_after
        )
    except OSError as error:
        raise RunloreError(f"{error.filename or output_dir}: {error.strerror or error}") from None
    if outcome.step < outcome.planned_steps and not outcome.ruined:
        is_saved = (output_dir / f"checkpoint-{outcome.step}").exists()
        saved = "with a checkpoint" if is_saved else "without a checkpoint"
        say(f"Stopped at step {outcome.step:,} of {outcome.planned_steps:,}, {saved}. Add --resume to go on.")
    if outcome.signal:
        sys.exit(_EXIT_STATUS_OF_SIGNALS + outcome.signal)
    if _is_main_process():
        _report(outcome, output_dir, fail_on)


def _checked(asked: dict[str, Any]) -> "list[Finding]":
    from runlore.train.settings import Request, resolve

    if (request := Request(**asked, suited=_suited)).is_bare:
        raise RunloreError(
            "there is nothing to check: give --preset tiny, --config FILE, or --model and --data"
        )
    config = resolve(request, say)
    from runlore.train import frame

    return frame.check(config, say)


def _suited(config: Any) -> dict[str, Any]:
    from runlore.train.world_action.sizing import suited_settings

    return suited_settings(config)


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if _is_main_process():
        click.echo("\n".join(screen().wrap(text, "", "  ")), err=True)


def _report(outcome: "Outcome", folder: Path, fail_on: "Severity | None") -> None:
    from runlore.diagnose import explain
    from runlore.render.terminal import report_text

    if score := outcome.held_out:
        before, after = (number(float(score[when])) for when in ("before", "after"))
        error = (
            f" (standard error of the change {number(score['standard_error'], 2)})"
            if score["standard_error"]
            else ""
        )
        others = "".join(
            f"; {name} {number(float(value))}" for name, value in (score["also"] | score["baselines"]).items()
        )
        show(
            "\n".join(
                [
                    *screen().wrap(
                        f"Held-out {score['metric']}: {before} before, {after} after{error}{others}."
                    ),
                    "",
                ]
            )
        )
    # A stop that was asked for is no fault.
    report = explain(folder, ignore=["run-ended-early"] * (outcome.step < outcome.planned_steps))
    show(report_text(report, screen()))
    exit_if_reached(report.findings, fail_on)
