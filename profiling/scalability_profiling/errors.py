"""The errors of both packages. Each message gives the cause and the remedy."""

__all__ = ["DamagedRunError", "InputError", "ScalabilityError"]


class ScalabilityError(Exception):
    """A failure that is not the fault of the input. Commands exit with 1."""


class InputError(ScalabilityError, ValueError):
    """Bad input or usage. Commands exit with 2."""


class DamagedRunError(InputError):
    """One run cannot be used. A study lists it as excluded and goes on."""
