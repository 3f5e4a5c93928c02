"""The errors that a user can cause and correct. The command line prints them and exits 2."""


class NirnavError(Exception):
    """A request that nirnav refuses. The message gives the cause and the remedy."""


class DataError(NirnavError):
    """A recording or an input array that cannot be used as it is."""


class ModelError(NirnavError):
    """A model that cannot be loaded, or cannot be converted faithfully."""


class BackendError(NirnavError):
    """A back end that is missing or that failed while it ran."""


def summarize_exception(error: BaseException) -> str:
    """Return the type and first line of another library's exception, to quote in a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


class OverflowWarning(UserWarning):
    """A voltage saturated at the limit of its register, as it does on the chip."""
