"""Errors whose message is written for the user: it gives the cause and the fix, and needs no traceback."""


class ShardlineError(Exception):
    """The work could not be done. Commands exit with status 1."""


class InputError(ShardlineError):
    """What the user gave is wrong or not supported. Commands exit with status 2, and routes answer 400."""
