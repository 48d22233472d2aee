"""The one exception that runlore raises on purpose."""


class RunloreError(Exception):
    """Bad input or bad configuration. The message names the cause."""
