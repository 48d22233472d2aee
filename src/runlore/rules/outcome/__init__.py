"""What happened to a run, whatever the cause: it broke, got worse or did not learn."""
