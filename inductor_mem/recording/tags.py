"""How user metadata and module names nest."""

import itertools
from collections.abc import Iterable


def join_metadata(outer: str, inner: str) -> str:
    return f"{outer}/{inner}" if outer and inner else outer or inner


def shared_start(paths: Iterable[str], separator: str) -> str:
    columns = zip(*(path.split(separator) for path in paths), strict=False)
    return separator.join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns))
