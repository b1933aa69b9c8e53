"""Erasing a concept by editing weights."""
