"""Presents analyses: on a terminal, as JSON, as a page, and in other tools' formats.

The names here are for a command line that must not import numpy to list them.
"""

GROUPING_NAMES = ("module", "role", "op", "line", "tag", "graph")
EXPORT_FORMATS = ("snapshot", "perfetto", "parquet", "html")
