"""Reads [tool.inductor-mem] from pyproject.toml."""

import difflib
import sys
from pathlib import Path
from typing import Any

from inductor_mem._problems import InductorMemError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TYPES = {"require-cudagraphs": bool, "allow": list, "expect": list, "max-rerecordings": int, "junit": str}
_TYPE_NAMES = {bool: "true or false", list: "a list of strings", int: "a whole number", str: "a string"}


def find_settings(chosen: Path | None) -> tuple[Path | None, dict[str, Any]]:
    """The chosen file, else the nearest pyproject.toml with our table; and its settings, under their Python names."""
    here = Path.cwd()
    for path in [chosen] if chosen else (folder / "pyproject.toml" for folder in (here, *here.parents)):
        if (chosen or path.is_file()) and (table := _read_table(path)) is not None:
            return path, _checked(table, path)
    if chosen:
        raise InductorMemError(f"{chosen} has no [tool.inductor-mem] table")
    return None, {}


def _read_table(path: Path) -> Any:
    try:
        tools = tomllib.loads(path.read_bytes().decode("utf-8-sig")).get("tool")
    except OSError as error:
        raise InductorMemError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InductorMemError(f"{path} is not valid TOML: {error}") from error
    return tools.get("inductor-mem", tools.get("inductor_mem")) if isinstance(tools, dict) else None


def _checked(table: Any, path: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InductorMemError(f"{path}: tool.inductor-mem must be a table")
    settings = {}
    for key, value in table.items():
        if (expected := _TYPES.get(key.replace("_", "-"))) is None:
            (nearest,) = difflib.get_close_matches(key, _TYPES, n=1, cutoff=0)
            raise InductorMemError(f"{path}: [tool.inductor-mem] has no setting {key!r}; the nearest is {nearest!r}")
        items = value if isinstance(value, list) else []
        if expected is not type(value) or not all(isinstance(each, str) for each in items):
            raise InductorMemError(f"{path}: {key} must be {_TYPE_NAMES[expected]}, not {value!r}")
        settings[key.replace("-", "_")] = path.parent / str(value) if key == "junit" else value
    return settings
