"""The package's exception."""


class HighwaterError(Exception):
    """A cluster did not start, or refused what it was asked. The message says why."""
