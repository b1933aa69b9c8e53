"""Checkpoints, the layouts of erasures, and the names of weights."""
