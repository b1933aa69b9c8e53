"""The `cce` command."""
