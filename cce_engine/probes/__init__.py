"""Ways to get a concept back out of a model."""
