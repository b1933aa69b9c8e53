"""Models in memory: prompts to conditioning, and noisy latents to predictions."""
