"""Keep the lab's small logs as fixtures: make_lab_logs.py FOLDER, after `fault_lab.py --logs FOLDER`."""

import json
import sys
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "lab_logs"
MOST_BYTES = 24_000

FIXTURES.mkdir(exist_ok=True)
for log in Path(sys.argv[1]).glob("*-0.json"):
    text = json.dumps(json.loads(log.read_bytes()), separators=(",", ":")).replace("},{", "},\n{") + "\n"
    if len(text) <= MOST_BYTES:
        (FIXTURES / log.name.replace("-0.json", ".json")).write_text(text)
