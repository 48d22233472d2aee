"""Scores runlore on public runs that were labelled before it saw them.

    python benchmarks/field.py FOLDER [--batch N] [--misses]

field_labels.jsonl has each run's address and its model-made label. A run is read from
FOLDER/ID/trainer_state.json, and downloaded there from GitHub if it is missing.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlopen

import runlore
from runlore.files import replacing

LABELS = [
    json.loads(line) for line in Path(__file__).with_name("field_labels.jsonl").read_text().splitlines()
]


def log_of(label: dict, folder: Path, name: str = "trainer_state.json") -> Path:
    path = folder / label["id"] / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        address = quote("{repo}/{commit}/{path}".format(**label))
        with (
            urlopen(f"https://raw.githubusercontent.com/{address}", timeout=60) as reply,
            replacing(path) as draft,
        ):
            draft.write_bytes(reply.read())
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, default=max(label["batch"] for label in LABELS))
    parser.add_argument("--misses", action="store_true", help="list each run that went wrong")
    asked, counts = parser.parse_args(), Counter()
    for label in LABELS:
        if label["batch"] != asked.batch or not (label.get("healthy") or label.get("faults")):
            continue
        report = runlore.explain(log_of(label, asked.folder))
        alarms = {
            finding["rule"] for finding in report.to_dict()["findings"] if finding["severity"] != "note"
        }
        # The first release has no outcome, and calls any run without an alarm free of faults.
        outcome = report.to_dict().get("outcome", "faulty" if alarms else "healthy")
        truth = "healthy" if label.get("healthy") else "faulty"
        named = [not alarms.isdisjoint(rules) for rules in label.get("faults", [])]
        counts.update({truth: 1, (truth, outcome): 1, "faults": len(named), "named": sum(named)})
        if asked.misses and (outcome != truth or not all(named)):
            print(label["id"], truth, label.get("faults", ""), label["why"], "->", report.verdict)
    print(f"Faults named: {counts['named']} of {counts['faults']}")
    for truth in ("faulty", "healthy"):
        calls = ", ".join(
            f"{counts[truth, outcome]} {outcome}" for outcome in ("faulty", "unclear", "healthy")
        )
        print(f"Of {counts[truth]} {truth} runs: {calls}")


if __name__ == "__main__":
    main()
