"""`install`, `uninstall` and `status`. Torch is imported only once `install` is called."""

from __future__ import annotations

import sys
import threading
from typing import Iterable

from .report import Status
from .settings import Settings

_lock = threading.RLock()
_status = Status()
_skip: frozenset[str] = frozenset()


def install(
    engine: str = "auto", *, dtype: object = None, skip: str | Iterable[str] = (), compile: bool | None = None
) -> Status:
    """Repair the installed `apex.amp`, or supply one. Call it before `amp.initialize`.

    `engine` is "apex", "builtin" or "auto". `dtype="bfloat16"` runs O1 to O3 in bf16. `skip` names fixes to
    leave out, as `status()` lists them. `compile=True` runs the models that `amp.initialize` is given through
    torch.compile. A second call is harmless, and a call that fails changes nothing.
    """
    global _status, _skip
    with _lock:
        settings = Settings.resolve(engine, dtype, skip, compile)
        from . import engines

        engines.check_fix_names(settings.skip)
        if _status.installed:
            _check_same(settings)
            return _status
        waiting = _arm(_launchers(), False)
        try:
            _status, _skip = engines.start(settings), settings.skip
        except BaseException:
            engines.stop()
            _arm(waiting, True)
            raise
        return _status


def uninstall() -> None:
    """Put back all that `install` and `amp.initialize` changed in torch and apex. Models keep their dtype."""
    global _status
    with _lock:
        _arm(_launchers(), False)
        if _status.installed:
            from . import engines

            engines.stop()
            _status = Status()


def status() -> Status:
    """The engine and why it was picked, and whether each fix is applied, not needed or skipped."""
    return install() if _launchers() else _status


def _arm(launchers: list[object], armed: bool) -> list[object]:
    for launcher in launchers:
        vars(launcher)["ampshim_armed"] = armed
    return launchers


def _launchers() -> list[object]:
    """The hook by which `ampshim run` installs at the first `import apex`, if it has not fired yet."""
    return [finder for finder in sys.meta_path if getattr(finder, "ampshim_armed", False)]


def _check_same(settings: Settings) -> None:
    is_same = (settings.dtype, settings.skip, settings.compile) == (_status.dtype, _skip, _status.compile)
    if settings.engine not in ("auto", _status.engine) or not is_same:
        raise RuntimeError(
            f"ampshim is already installed with engine={_status.engine!r}, dtype={_status.dtype!r}, "
            f"skip={sorted(_skip)} and compile={_status.compile}. "
            "Call ampshim.uninstall() before installing it with other settings."
        )
