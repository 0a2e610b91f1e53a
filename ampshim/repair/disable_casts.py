"""`amp.disable_casts` at every level, nested, per thread, and safe against exceptions."""

from __future__ import annotations

from ..core.casts import regions
from ..patching import Patches
from .apex_modules import amp, amp_state


def apply(patches: Patches) -> None:
    handle = amp("handle")
    # On the class: O1's handle shadows it, and it is there again when that level ends.
    patches.set(type(amp_state()), "handle", handle.NoOpHandle())
    patches.replace_generator(handle.disable_casts, regions.disable_casts.__wrapped__)  # type: ignore[attr-defined]
    patches.wrap(handle.AmpHandle, "_disable_casts", lambda *_: regions.uncast())
