"""Presents analyses: on a terminal, and as JSON."""

GROUPING_NAMES = ("module", "role", "op", "line", "tag", "graph")
"""The keys of analysis.groups.GROUPINGS, for a command line that must not import numpy to list them."""
