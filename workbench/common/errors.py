"""The exception for invalid user input, and helpers that validate values and format messages."""

from collections.abc import Iterable


class WorkbenchError(Exception):
    """An error that the user can correct, such as invalid input. The message names the cause."""


def format_list(names: Iterable[object], limit: int = 10) -> str:
    """Join the first `limit` names with commas, and append the count of the remaining ones."""
    texts = [str(name) for name in names]
    remainder = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + remainder


def check_count(name: str, value: object) -> int:
    """Return `value`, or raise a `WorkbenchError` for the parameter `name` unless it is >= 1."""
    if type(value) is not int or value < 1:
        raise WorkbenchError(f"{name} must be an integer of at least 1; got {value!r}.")
    return value


def resolve_choice(kind: str, name: str, choices: Iterable[str]) -> str:
    """Return the choice that equals `name`, ignoring letter case.

    Args:
        kind: What is being chosen, for the error message.
        name: The requested choice.
        choices: The valid names.

    Raises:
        WorkbenchError: If no choice matches. The message lists the choices.
    """
    by_lowercase = {choice.lower(): choice for choice in choices}
    if str(name).lower() not in by_lowercase:
        valid_names = ", ".join(by_lowercase.values())
        raise WorkbenchError(f"Unknown {kind} {name!r}. Choose from: {valid_names}.")
    return by_lowercase[str(name).lower()]
