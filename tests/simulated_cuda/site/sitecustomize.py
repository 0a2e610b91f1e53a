"""Gives the simulated devices to every Python process that has this folder on its PYTHONPATH."""

import importlib.util
import sys
from pathlib import Path

# Loaded by its path, because the checkout need not be on this process's own.
_spec = importlib.util.spec_from_file_location("tests.simulated_cuda", Path(__file__).parents[1] / "__init__.py")
sys.modules[_spec.name] = _package = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_package)
_package.install()
