"""Faults in how a policy samples, drifts and is paid."""
