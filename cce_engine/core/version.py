"""The release. Reports and journals record it."""

__version__ = "0.4.0"
