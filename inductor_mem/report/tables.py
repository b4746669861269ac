"""The look that all terminal output shares."""

import io
import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from inductor_mem.report.text import printable

WIDTH_WITHOUT_TERMINAL = 120


def new_console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(width=None if sys.stdout.isatty() else WIDTH_WITHOUT_TERMINAL, highlight=False)


def new_table() -> Table:
    return Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")


def plain(text: str, style: str = "") -> Text:
    """Text objects are not searched for markup."""
    return Text(printable(text), style=style)
