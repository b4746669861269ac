"""The settings in force for the CPU allocator."""

import os
from typing import Any

from inductor_mem._problems import report_problem
from inductor_mem.allocator_settings import SettingsError, parser
from inductor_mem.native.api import Native
from inductor_mem.tracking import host_memory

_UNLIMITED = 2**64 - 1

_settings: dict[str, Any] | None = None
_fraction: float | None = None  # from set_memory_fraction, which outlasts set_allocator_settings


def current() -> dict[str, Any]:
    """The environment is read at first use."""
    global _settings
    if _settings is None:
        _settings = {}
        if (variable := parser.first_set(parser.CPU_VARIABLES, os.environ)) is not None:
            try:
                _settings = parser.parse(os.environ[variable])
            except SettingsError as error:
                report_problem("settings", f"the CPU allocator keeps its defaults: {variable}, {error}", error)
    return _settings


def replace(settings: dict[str, Any]) -> None:
    global _settings, _fraction
    _settings = settings
    if "cpu_memory_fraction" in settings:
        _fraction = None


def set_fraction(fraction: float) -> None:
    global _fraction
    _fraction = fraction


def fraction() -> float:
    return current().get("cpu_memory_fraction", 1.0) if _fraction is None else _fraction


def has_limit() -> bool:
    """Torch's own variables cannot set one, so a job that leaves our allocator off is never warned about them."""
    is_mentioned = "cpu_memory_fraction" in os.environ.get(parser.OUR_VARIABLE, "")
    return (is_mentioned or _settings is not None or _fraction is not None) and fraction() < 1


def max_split_size() -> int | None:
    megabytes = current().get("max_split_size_mb")
    return None if megabytes is None else _bytes(megabytes)


def send(native: Native) -> None:
    settings = current()
    total = host_memory.total_bytes()
    allowed = int(fraction() * total)
    threshold = settings.get("garbage_collection_threshold")
    native.configure_cpu_allocator(
        max_split_size() or _UNLIMITED,
        _bytes(settings.get("max_non_split_rounding_mb", 20)),
        settings.get("roundup_power2_divisions", []),
        allowed if fraction() < 1 else _UNLIMITED,
        _UNLIMITED if threshold is None else int(threshold * allowed),
        _bytes(settings.get("cpu_spare_mb", 64)),
        settings.get("cpu_huge_pages", True),
        total // 32,  # The system may reclaim what the cache holds beyond this.
    )


def _bytes(megabytes: int) -> int:
    return min(megabytes << 20, 1 << 60)
