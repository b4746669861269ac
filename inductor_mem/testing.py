"""The pytest plugin. pytest loads it into every suite, so it imports torch only for a test that asks for it."""

from collections.abc import Callable, Iterable, Iterator

import pytest

from inductor_mem.analysis.dynamo_limits import evaluate_events
from inductor_mem.analysis.requirements import NothingToCheck, Requirements, evaluate
from inductor_mem.cudagraphs.windows import Window
from inductor_mem.recording.decisions import Decision
from inductor_mem.recording.dynamo_events import DynamoEvent
from inductor_mem.report.outcomes import as_lines

__all__ = ["CudagraphChecks", "skip_if_allocator_bypassed"]

skip_if_allocator_bypassed = pytest.mark.skip_if_allocator_bypassed
"""Skips a test or class when the CUDA allocator cannot serve CUDA graphs. It asks just before the test would run."""


class CudagraphChecks:
    """What the `cudagraphs` fixture gives. It sees only what runs during the test."""

    def __init__(
        self, decisions: Callable[[], list[Decision]], dynamo_events: Callable[[], list[DynamoEvent]] | None = None
    ) -> None:
        self.decisions = decisions
        self._dynamo_events = dynamo_events

    def assert_replayed(self, *, allow: str | Iterable[str] = (), max_rerecordings: int | None = None) -> None:
        """As ``check --require-cudagraphs``."""
        __tracebackhide__ = True
        codes = [allow] if isinstance(allow, str) else list(allow)
        self._assert(Requirements(require_cudagraphs=True, allow=codes, max_rerecordings=max_rerecordings))

    def assert_reason(self, code: str) -> None:
        """As ``check --expect``."""
        __tracebackhide__ = True
        self._assert(Requirements(expect=[code]))

    def assert_compiled(self, *, max_recompiles: int | None = 0, max_graph_breaks: int | None = 0) -> None:
        """As ``check --max-recompiles --max-graph-breaks``, where None is no limit. It needs no GPU."""
        __tracebackhide__ = True
        if max_recompiles is None and max_graph_breaks is None:
            raise ValueError("give max_recompiles or max_graph_breaks a limit")
        self._assert(Requirements(max_recompiles=max_recompiles, max_graph_breaks=max_graph_breaks))

    def _assert(self, wanted: Requirements) -> None:
        __tracebackhide__ = True
        try:
            decisions, events = self.decisions(), self._dynamo_events and self._dynamo_events()
            outcomes = evaluate({0: decisions}, wanted) if wanted.asks_about_cudagraphs() else []
            outcomes += evaluate_events("this test", events, bool(decisions), wanted)
        except NothingToCheck as error:
            raise AssertionError(str(error)) from None
        if failures := [each for each in outcomes if not each.passed]:
            raise AssertionError("\n".join(as_lines(failures)))


@pytest.fixture
def cudagraphs() -> Iterator[CudagraphChecks]:
    """Assert on the CUDA graphs, recompiles and graph breaks of backend="inductor_mem" during this test."""
    window = Window()
    yield CudagraphChecks(window.decisions, window.events_of_our_backend)
    window.close()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "skip_if_allocator_bypassed: skip if the CUDA allocator cannot serve CUDA graphs"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("skip_if_allocator_bypassed") is not None:
        import torch

        from inductor_mem.cudagraphs import guard

        if torch.cuda.is_available() and (cause := guard.obstacle(torch.device("cuda", torch.cuda.current_device()))):
            item.add_marker(pytest.mark.skip(reason=cause.headline()))
