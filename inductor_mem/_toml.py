"""Reads users' TOML files."""

import sys
from pathlib import Path
from typing import Any

from inductor_mem._problems import InductorMemError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except OSError as error:
        raise InductorMemError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InductorMemError(f"{path} is not valid TOML: {error}") from error
