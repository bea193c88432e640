"""The exceptions that users see. Each message states the cause and the remedy."""

import difflib
from collections.abc import Iterable


class EvoctlError(Exception):
    """An operation failed. The command line exits with status 1."""

    exit_status = 1


class InputError(EvoctlError, ValueError):
    """A setting, a name or a file is invalid. The command line exits with status 2."""

    exit_status = 2


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `known`, with the closest match. `kind` is a noun such as chip."""
    names = list(known)
    choices = f"Choose from: {', '.join(names)}." if names else "There are none."
    return InputError(f"Unknown {kind} {name!r}.{suggest_name(name, names)} {choices}")


def suggest_name(name: object, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name` in `known`, after a space, or an empty string."""
    names_by_lowercase = {candidate.lower(): candidate for candidate in known}
    query = str(name).lower()
    substring_matches = [candidate for candidate in names_by_lowercase if len(query) > 1 and query in candidate]
    matches = (
        substring_matches if len(substring_matches) == 1 else difflib.get_close_matches(query, names_by_lowercase, n=1)
    )
    return f" Did you mean '{names_by_lowercase[matches[0]]}'?" if matches else ""
