"""The form of every command's --help."""

import argparse
import textwrap
from typing import Any


def add_command(
    commands: Any, name: str, summary: str, examples: list[str], notes: str = "", **options: Any
) -> argparse.ArgumentParser:
    """Add the command's parser and return it. Each example is what follows the command's name."""
    lines = ["examples:", *(f"  inductor-mem {name} {each}".rstrip() for each in examples)]
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}. {notes}", 79, break_on_hyphens=False),
        epilog="\n".join(lines),
        formatter_class=argparse.RawDescriptionHelpFormatter,  # which keeps each example on one line, to be copied
        allow_abbrev=False,
        **options,
    )
    return parser
