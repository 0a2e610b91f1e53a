"""Installs ampshim at the first `import apex`. Python runs this at start-up when its folder is on PYTHONPATH.

It imports nothing that Python has not loaded already, and any Python 3 can read it.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _ampshim(module: str) -> "Any":
    import importlib.util

    if "ampshim" not in sys.modules:
        # The copy that started this process, which need not be on its path.
        spec = importlib.util.spec_from_file_location("ampshim", os.path.join(os.path.dirname(_HERE), "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["ampshim"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["ampshim"])
    return importlib.import_module(module)


class InstallOnImport:
    # `install` clears this, and looks for it by name.
    ampshim_armed = True

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "apex" or not self.ampshim_armed:
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: "Any") -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        # An import gives whatever stands in sys.modules when its loader is done.
        sys.modules.pop("apex", None)
        _ampshim("ampshim").install()
        __import__("apex")


class Metadata:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> None:
        return None

    def find_distributions(self, context: "Any" = None) -> "Any":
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
    if sys.version_info >= (3, 7):  # noqa: UP036 (a child may be any Python)
        sys.meta_path.insert(0, _finder)
        sys.meta_path.append(Metadata())
    _run_the_users_own()
