"""Picture in, answer out: is the concept there?"""
