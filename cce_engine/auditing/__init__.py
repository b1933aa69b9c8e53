"""The audit: arms, search, verdict and report."""
