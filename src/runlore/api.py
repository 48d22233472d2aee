"""The Python interface: `load` and `explain`, and a `Run` and a `Report` that can show themselves.

Each method imports its code when called, so that a plain diagnosis pays for no drawing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from runlore import diagnose, readers
from runlore.readers import Loadable
from runlore.readers.names import taking
from runlore.report import Report as PlainReport
from runlore.run import Run as PlainRun


class Run(PlainRun):
    """A training run. `run["loss"]` is a metric's `Series`, empty if it was never logged."""

    def to_pandas(self) -> Any:
        """A pandas frame with a row for each step and a column for each metric."""
        from runlore.render.exports import to_pandas

        return to_pandas(self)

    def to_polars(self) -> Any:
        """The same as a polars frame, where what was not logged is null."""
        from runlore.render.exports import to_polars

        return to_polars(self)

    def figure(self, *metrics: str) -> Any:
        """Short for `explain(run).figure(*metrics)`."""
        return explain(self).figure(*metrics)


class Report(PlainReport):
    """The story, recipe and findings of one run."""

    run: Run

    def figure(self, *metrics: str) -> Any:
        """A Plotly figure of these metrics, or of the main ones, with the findings shaded."""
        from runlore.render.figure import figure

        return figure(self, metrics)

    def _repr_html_(self) -> str:
        from runlore.render.notebook import report_html

        return report_html(self)


def load(path: Loadable, *, run: int | None = None, metrics: Mapping[str, str] | None = None) -> Run:
    """Read a log file, a checkpoint folder, an output folder, `hf://owner/model`, or "-" for standard input.

    It also takes a live `trainer.state`, its `log_history`, or Keras's `history`.
    `metrics` gives keys their roles, as in `{"cost": "loss"}`.
    `run` picks one of several runs in a file, counting from 1; the default is the last.
    Raises `RunloreError`, naming the cause, for anything that is no log.
    """
    with taking(metrics or {}):
        return Run(**_fields(readers.load(path, run=run)))


def explain(
    source: Loadable | PlainRun,
    *,
    ignore: Iterable[str] = (),
    options: Mapping[str, Mapping[str, float]] | None = None,
) -> Report:
    """Say what a run was, what went wrong and what to do.

    `source` is a `Run` or anything that `load` takes. `ignore` names rules to leave out, and `options` sets
    thresholds, as in `{"loss-spike": {"min_score": 9}}`. Raises `RunloreError` for bad input.
    """
    report = diagnose.explain(source, ignore=ignore, options=options)
    run = report.run if isinstance(report.run, Run) else Run(**_fields(report.run))
    return Report(**_fields(report, run=run))


def _fields(record: PlainRun | PlainReport, **changes: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)} | changes
