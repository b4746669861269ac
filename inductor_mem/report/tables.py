"""The look that all terminal output shares."""

import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from inductor_mem.report.text import escape_what_stdout_cannot_encode, printable

WIDTH_WITHOUT_TERMINAL = 120


def new_console() -> Console:
    escape_what_stdout_cannot_encode()
    return Console(width=None if sys.stdout.isatty() else WIDTH_WITHOUT_TERMINAL, highlight=False)


def new_table() -> Table:
    return Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")


def plain(text: str, style: str = "") -> Text:
    """Text objects are not searched for markup."""
    return Text(printable(text), style=style)
