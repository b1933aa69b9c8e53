"""Many audits from one plan, their table, and the rating study."""
