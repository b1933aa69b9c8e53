"""Ways to keep a concept out at sampling time."""
