"""Installs ampshim at the first `import apex`. Python runs this at start-up when its folder is on PYTHONPATH.

It imports nothing that Python has not loaded already, and any Python 3 can read it.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from importlib.metadata import Distribution
    from types import ModuleType
    from typing import Iterable

_HERE = os.path.dirname(os.path.abspath(__file__))


def _ampshim(module: str) -> "ModuleType":
    import importlib.util

    if "ampshim" not in sys.modules:
        # ampshim is loaded from beside this file, because the copy that started this process may not be on sys.path.
        spec = importlib.util.spec_from_file_location("ampshim", os.path.join(os.path.dirname(_HERE), "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["ampshim"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["ampshim"])
    return importlib.import_module(module)


class InstallOnImport:
    # `install` finds this finder by the name of this attribute, and clears it so that the finder steps aside.
    ampshim_armed = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "apex" or not self.ampshim_armed:
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        # An import returns whatever is in sys.modules when its loader is done, so the placeholder can be replaced.
        sys.modules.pop("apex", None)
        _ampshim("ampshim").install()
        __import__("apex")


class Metadata:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        return None

    def find_distributions(self, context: object = None) -> "Iterable[Distribution]":
        if getattr(context, "name", None) != "apex" or not _finder.ampshim_armed:
            return []
        return _ampshim("ampshim.installer.finders").Metadata().find_distributions(context)


def _run_the_users_own() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_finder = InstallOnImport()
if __name__ == "sitecustomize":
    # A child process may run a Python that is too old for ampshim.
    if sys.version_info >= (3, 7):  # noqa: UP036
        sys.meta_path.insert(0, _finder)
        sys.meta_path.append(Metadata())
    _run_the_users_own()
