"""The exception for invalid user input, and spelling suggestions for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An invalid path, setting or file, which the user can correct.

    A command prints the message without a traceback, and exits with status 2.

    Example:
        >>> try:
        ...     model = petreid.load_model("model")
        ... except petreid.InputError as error:
        ...     print(error)
    """


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the choice closest to `word`, or an empty string if there are no choices."""
    spellings = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(word.casefold(), list(spellings), n=1, cutoff=0)
    return f" Did you mean '{spellings[matches[0]]}'?" if matches else ""
