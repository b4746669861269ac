"""What hot paths need to know of the switch. Only switch.py writes it."""

from inductor_mem.native.api import Native

native: Native | None = None
"""The library, from when it was first needed."""

tagging: Native | None = None
"""The library while tagging is on, else None."""
