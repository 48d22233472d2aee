"""Faults of DPO, KTO, ORPO, CPO and reward models."""
