"""What a guard did, as it is stored in a trainer state and printed to the console."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from runlore.errors import RunloreError
from runlore.readers.limits import MAX_STEP
from runlore.run import GUARD_ACTIONS, Intervention
from runlore.words import shorten

# Not the class's name, or `restore_callback_states_from_checkpoint` would build a new guard from it.
RECORD_KEY = "runlore.Guard"
RECORD_VERSION = 1
_MOST_ACTIONS = 1000
_LINE = re.compile(
    rf"runlore guard: ({'|'.join(GUARD_ACTIONS)}) at step (\d{{1,15}})(?: \(since (\d{{1,15}})\))?"
    r"(?: x(0\.\d{1,9}))?(?:, ([a-z0-9-]{1,40}))?: (.{0,600})"
)


def as_record(interventions: Iterable[Intervention]) -> dict[str, Any]:
    return {"version": RECORD_VERSION, "actions": [asdict(item) for item in interventions]}


def from_record(record: dict[str, Any]) -> tuple[Intervention, ...]:
    if not record:
        return ()
    if record.get("version") != RECORD_VERSION:
        raise RunloreError("its guard's record was written by a newer runlore")
    actions = record.get("actions")
    checked = map(_checked, actions[:_MOST_ACTIONS] if isinstance(actions, list) else ())
    return tuple(item for item in checked if item)


def as_line(item: Intervention) -> str:
    since = f" (since {item.first_step})" if item.first_step != item.step else ""
    factor = f" x{item.factor:g}" if item.factor != 1 else ""
    rule = f", {item.rule}" if item.rule else ""
    return f"runlore guard: {item.action} at step {item.step}{since}{factor}{rule}: {item.text}"


def from_console(text: str) -> tuple[Intervention, ...]:
    found = _LINE.findall(text) if "runlore guard: " in text else []
    actions = [
        {
            "action": action, "step": int(step), "first_step": int(first or step), "text": said.strip(),
            "rule": rule, "factor": float(factor or 1),
            "severity": "warning" if action == "preflight" else "note",
        }
        for action, step, first, factor, rule, said in found
    ]  # fmt: skip
    # A stretch of skips is printed as it begins, and again as it ends.
    latest = {(action["action"], action["rule"], action["first_step"]): action for action in actions}
    return from_record({"version": RECORD_VERSION, "actions": list(latest.values())})


def _checked(fields: Any) -> Intervention | None:
    if not isinstance(fields, dict) or fields.get("action") not in GUARD_ACTIONS:
        return None
    step, first, factor = fields.get("step"), fields.get("first_step"), fields.get("factor")
    if not (type(step) is int and type(first) is int and 0 <= first <= step <= MAX_STEP):
        return None
    text, rule = (value if isinstance(value := fields.get(name), str) else "" for name in ("text", "rule"))
    factor = factor if isinstance(factor, float) and 1e-3 <= factor <= 1 else 1.0
    severity = fields["severity"] if fields.get("severity") in ("warning", "error") else "note"
    return Intervention(fields["action"], step, first, shorten(text, 600), rule[:40], factor, severity)
