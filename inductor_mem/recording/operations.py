"""What the watched calls of a job say of all the eager blocks that have one site and one size."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from inductor_mem.recording.schema import Operation

SiteAndSize = tuple[int, int]


class Making(NamedTuple):
    name: str | None
    shape: list[int] | None
    dtype: str | None


class Operations:
    def __init__(self, operations: Iterable[Operation]) -> None:
        self._seen: dict[SiteAndSize, list[Operation]] = defaultdict(list)
        self._uses: dict[SiteAndSize, set[str]] = defaultdict(set)
        for each in {each.id: each for each in operations}.values():  # each label file repeats them
            if each.facts and not each.name:
                self._uses[each.site, each.size].update(each.facts)
            else:
                self._seen[each.site, each.size].append(each)

    def known(self) -> Collection[SiteAndSize]:
        return self._seen.keys()

    def of(self, site: int, size: int) -> Making | None:
        """Return the operator, shape and dtype of the blocks of this site and size.

        One line may make several blocks of one size. They get all their names, and a shape only if they agree.
        """
        if not (seen := self._seen.get((site, size))):
            return None
        shape, dtype = seen[0].shape, seen[0].dtype
        is_agreed = all((each.shape, each.dtype) == (shape, dtype) for each in seen)
        return Making(
            _joined([each.name for each in seen if each.name]), *((shape, dtype) if is_agreed else (None, None))
        )

    def uses_of(self, site: int, size: int) -> Collection[str]:
        """Return the facts about what other operators did with any such block."""
        return self._uses.get((site, size), ())

    def with_fact(self, fact: str) -> dict[SiteAndSize, set[str]]:
        """Return the kinds of block of which this was always true, each with all that was."""
        return {key: facts for key, facts in self._facts.items() if fact in facts}

    @functools.cached_property
    def _facts(self) -> dict[SiteAndSize, set[str]]:
        named = {key: [set(each.facts) for each in seen if each.name] for key, seen in self._seen.items()}
        return {key: always for key, facts in named.items() if facts and (always := set.intersection(*facts))}

    @functools.cached_property
    def searches(self) -> set[SiteAndSize]:
        """Return the workspaces of cuDNN's search: those that only first calls took, at a site with later calls."""
        repeating = {site for (site, _), seen in self._seen.items() if any("repeated" in each.facts for each in seen)}
        return {key for key in self.with_fact("first_workspace") if key[0] in repeating}


def _joined(names: list[str]) -> str | None:
    """Put what was made within one operator under that operator's name, if there are several such."""
    inner: dict[str, set[str]] = defaultdict(set)
    for name in names:
        inner[name.rpartition(" in ")[2]].add(name)
    return " or ".join(outer if len(each) > 1 else min(each) for outer, each in inner.items()) or None
