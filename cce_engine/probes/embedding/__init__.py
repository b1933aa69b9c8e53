"""Concept Inversion: learning a word embedding on the frozen model."""
