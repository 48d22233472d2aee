"""Reads a Hugging Face Trainer log, and says what the run was, what went wrong and what to do."""

from runlore.diagnose import explain
from runlore.errors import RunloreError
from runlore.readers import load
from runlore.report import Report
from runlore.run import Run

__all__ = ["Report", "Run", "RunloreError", "explain", "load"]
