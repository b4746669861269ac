"""Sizes and users' text, made fit for a terminal."""

import io
import sys

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def printable(text: str) -> str:
    """Escapes control characters, line breaks and direction marks, which a terminal would act on."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def escape_what_stdout_cannot_encode() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def keep_end(text: str, width: int) -> str:
    """Long module names differ at their ends."""
    return text if len(text) <= width else "…" + text[len(text) - width + 1 :]


def unit_for(size: int) -> tuple[str, int]:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return _UNITS[power], 1024**power


def format_size(size: int) -> str:
    unit, scale = unit_for(size)
    return f"{size} B" if scale == 1 else f"{size / scale:.1f} {unit}"
