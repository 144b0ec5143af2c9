"""Import optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or raise an error that says how to install the package's ``extra`` that provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        command = f'pip install ".[{extra}]"'
        raise ModuleNotFoundError(f"this needs {module.split('.')[0]}: run {command} in a clone of sb3_obi") from error
