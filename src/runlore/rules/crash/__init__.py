"""How the job died. `readers/text/crashes.py` has each kind's signs, and finds the first cause."""
