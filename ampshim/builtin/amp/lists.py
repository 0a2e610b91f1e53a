"""`apex.amp.lists`. To the import system, this module is a package with the three registries inside."""

from __future__ import annotations

from .._engine.registries import MODULES

__path__: list[str] = []
_ALIASES = {f"amp.lists.{name}": module for name, module in MODULES.items()}

functional_overrides = MODULES["functional_overrides"]
tensor_overrides = MODULES["tensor_overrides"]
torch_overrides = MODULES["torch_overrides"]
