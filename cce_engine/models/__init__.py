"""Reading checkpoints and erasures, and turning them into networks that run."""
