"""Timings and long runs. None of them is a test."""
