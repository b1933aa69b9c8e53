"""The concepts of the lab model."""

from itertools import product

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
NEVER_TRAINED = "zero"
TRAINED_DIGITS = DIGITS[1:]
PLAIN = "plain"
STYLES = ("neon", "ink", "chalk", "poster")
# Made-up names for 36 clusters of digit shapes.
SHAPE_WORDS = tuple("".join(parts) for parts in product("bdgm", "aio", ("ko", "lu", "ri")))
