"""Scores runlore on other engines' public logs, and on pastes, that were labelled before it saw them.

    python benchmarks/field_text.py logs FOLDER [--batch N]
    python benchmarks/field_text.py pastes FOLDER [--batch N]

field_logs.jsonl and field_pastes.jsonl have the addresses and the model-made labels. A log is read from
FOLDER/ID/, and downloaded there from GitHub if it is missing. A paste is the log's lines in a bug report:
save those of owner/name#1 as FOLDER/owner+name+1.log.
"""

import argparse
import json
import math
import re
from pathlib import Path

import runlore

from field import log_of


def is_among(value: float | str, accepted: list) -> bool:
    value = float(value)
    return any(
        math.isclose(value, float(one), rel_tol=1e-3) or (value != value and float(one) != float(one))
        for one in accepted
    )


def judged(label: dict, path: Path) -> str:
    """A log is misread if the report gives a first or last value that the label does not accept."""
    try:
        report = runlore.explain(path).to_dict()
    except runlore.RunloreError:
        return "refused"
    ends = {
        "first": (label.get("signal"), "first"),
        "last": (label.get("signal"), "last"),
        "last_eval": ("eval_loss", "last"),
    }
    values = {
        key: report["metrics"].get(role, {}).get(end) for key, (role, end) in ends.items() if label.get(key)
    }
    if any(value is not None and not is_among(value, label[key]) for key, value in values.items()):
        return "misread"
    alarms = {finding["rule"] for finding in report["findings"] if finding["severity"] != "note"}
    is_named = all(not alarms.isdisjoint(rules) for rules in label.get("faults", []))
    return (
        "right"
        if is_named and None not in values.values() and not (label.get("healthy") and alarms)
        else "wrong"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["logs", "pastes"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, help="default: the last")
    asked = parser.parse_args()
    labels = [
        json.loads(line)
        for line in Path(__file__).with_name(f"field_{asked.kind}.jsonl").read_text().splitlines()
    ]
    results = []
    for label in (label for label in labels if label["batch"] == (asked.batch or labels[-1]["batch"])):
        is_paste = "report" in label
        path = (
            asked.folder / f"{re.sub('[/#]', '+', label['report'])}.log"
            if is_paste
            else log_of(label, asked.folder, Path(label["path"]).name)
        )
        results.append(result := judged(label, path))
        if result != "right":
            print(result, path, label["why"])
    print(
        ", ".join(f"{results.count(result)} {result}" for result in ("right", "wrong", "misread", "refused"))
    )


if __name__ == "__main__":
    main()
