"""What Dynamo did with a compiled function, other than make one graph of it. These fields are public."""

from collections.abc import Iterable
from dataclasses import dataclass

EAGER_CAUSES = {
    "recompile_limit": "it reached the recompile limit",
    "disabled": "it is under torch.compiler.disable",
    "skipped": "Dynamo skipped it",
    "suppressed_error": "compiling it failed, and suppress_errors is on",
}


@dataclass(frozen=True)
class DynamoEvent:
    kind: str  # recompile, graph_break, eager_frame, stock_compile or not_observed
    function: str | None
    source: str | None  # the line of a graph break, and otherwise the function's first line
    message: str  # the guard that failed, the reason for a break, or the error
    cause: str | None = None  # of an eager frame: one of EAGER_CAUSES
    compile_id: str | None = None
    tag: str | None = None
    file: str | None = None  # the path of the file in `source`
    user_source: str | None = None  # the nearest line of the user's own code, if `source` is a library's

    def headline(self) -> str:
        place = "".join(f" {word} {line}" for word, line in (("at", self.source), ("from", self.user_source)) if line)
        why = EAGER_CAUSES.get(self.cause or "", self.cause)
        lead = {
            "recompile": f"{self.function}{place} was compiled again{f' under the tag {self.tag}' if self.tag else ''}",
            "graph_break": f"graph break in {self.function}{place}",
            "eager_frame": f"{self.function}{place} runs eagerly, because {why}",
            "stock_compile": f"{self.function}{place} went to stock Inductor",
        }.get(self.kind)
        return ": ".join(filter(None, (lead, self.message)))


def distinct(events: Iterable[DynamoEvent]) -> list[DynamoEvent]:
    """Dynamo meets one graph break again in each frame above it, and in each recompile. Keep the first of those."""
    found: dict[object, DynamoEvent] = {}
    for place, each in enumerate(events):
        identity = (each.kind, each.file, each.source, each.function, each.message)
        found.setdefault(place if each.kind == "recompile" else identity, each)
    return list(found.values())
