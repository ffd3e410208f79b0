"""Optional extensions of a learner, which `--with` chooses by name. There is a file for each interface in `base.py`."""
