"""Finding real words that draw the concept."""
