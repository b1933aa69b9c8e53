"""Errors, progress and the small types that every layer shares."""
