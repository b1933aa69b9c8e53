"""The release. Reports and journals record it."""

__version__ = "0.5.0"
