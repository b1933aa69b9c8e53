"""Concept Inversion: learning a word on a frozen model."""
