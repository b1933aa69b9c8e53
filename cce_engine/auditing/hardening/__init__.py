"""Hardening: search, erase what was found, and search again."""
