"""The fault lab: real, tiny training runs with faults planted in them, and healthy ones to match."""
