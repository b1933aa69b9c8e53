"""The verbs of the `cce` command, as Python functions."""
