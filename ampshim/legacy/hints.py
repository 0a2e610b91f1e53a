"""One line that names the cure, for an error that an entry knows."""

from __future__ import annotations

import re
import sys
import traceback
from typing import Iterator

from . import switches
from .entries import Cure, Entry, Restore, Supply
from .restoring import is_needed
from .table import ENTRIES

_told: set[str] = set()


def tell_once(message: str, topic: str = "") -> None:
    """It goes straight to stderr, because old scripts often silence warnings, and logging too."""
    topic = topic or message
    if topic not in _told and sys.stderr is not None:
        _told.add(topic)
        print(f"ampshim: {message}", file=sys.stderr)


def tell(entry: Entry, first: str = "") -> None:
    cure = "This needs an edit." if entry.cure is Cure.EDIT else f"`ampshim run {entry.cure.value}` cures that."
    advice = "" if entry.cure is Cure.LEGACY else entry.advice
    words = (first, f"{entry.what.rstrip('.')}: refused since {entry.since}.", cure, advice)
    tell_once(" ".join(filter(None, words)), entry.name)


def entry_for(error: BaseException) -> Entry | None:
    """The entry whose flag is off, and which knows this error."""
    return next((entry for entry in _knowing(error) if not switches.is_on(entry)), None)


def _knowing(error: BaseException) -> Iterator[Entry]:
    text = "".join(traceback.format_exception_only(type(error), error))
    # An error from a worker carries its traceback in its message.
    place = "".join(traceback.format_tb(error.__traceback__)) + text
    for entry in ENTRIES:
        if is_needed(entry):
            patterns = [*_lost(entry), *(entry.errors if re.search(entry.raised_at, place) else ())]
            if any(re.search(pattern, text) for pattern in patterns):
                yield entry


def explain_death(error: BaseException) -> None:
    """A script may have answered the error with one of its own, so this looks at the causes too."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is each for each in seen):
        seen.append(link)
        entry = entry_for(link)
        if entry is not None:
            tell(entry)
            return
        link = link.__cause__ or link.__context__
    # An error's text cannot show whether a cure will take the call, so the flag may have been named in vain.
    for entry in _knowing(error):
        if entry.cure is Cure.LEGACY and entry.advice:
            tell_once(f"{entry.what}: `--legacy` does not cover this call. {entry.advice}")
            return


def _lost(entry: Entry) -> Iterator[str]:
    """The errors for the names and modules that the entry puts back."""
    for change in entry.changes:
        if isinstance(change, Supply):
            yield rf"No module named '{re.escape(change.module)}'"
            yield _missing(*change.module.rpartition(".")[::2])
        elif isinstance(change, Restore):
            yield _missing(change.owner, "|".join(change.pairs))


def _missing(owner: str, names: str) -> str:
    module = re.escape(owner)
    if ":" in owner:
        # The message has the name of the object's own class, which may be a script's subclass.
        kind = "Tensor" if owner.endswith(":Tensor") else r"\w*Iter" if owner.endswith("Iter") else r"[\w.]+"
        return rf"'{kind}' (object )?has no attribute '({names})'"
    # The last is pickle's.
    forms = "module '{0}' has no attribute '({1})'|import name '({1})' from '{0}'|attribute '({1})' on <module '{0}'"
    return forms.format(module, names)
