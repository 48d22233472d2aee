"""Set up .venv with everything that the tests need, and run them. Arguments go to pytest."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# The tests of a file share its trained models, and tiny models gain nothing from threads.
IN_PARALLEL = ["--numprocesses=2", "--dist=loadfile"]
os.environ.setdefault("OMP_NUM_THREADS", "1")

if not PYTHON.exists():
    venv.create(ROOT / ".venv", with_pip=True)
for command in (
    ["pip", "install", "--quiet", "--editable", ".[dev]"],
    # Without its dependencies, since it holds numpy below 2 for no need of its own.
    ["pip", "install", "--quiet", "--no-deps", "openpi-client"],
    ["pytest", *IN_PARALLEL, *sys.argv[1:]],
):
    if status := subprocess.run([PYTHON, "-m", *command], cwd=ROOT).returncode:
        sys.exit(status)
