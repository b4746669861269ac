"""The interface of a technique: it proposes where it could be used, applies itself, and owns one key of the plan."""

import abc
import enum
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from inductor_mem.analysis.advice.blocks import Blocks
from inductor_mem.analysis.timeline.extents import Extents
from inductor_mem.fitting.facts import Entry, Findings, ModuleFacts, Use, Value
from inductor_mem.fitting.survey import Survey

if TYPE_CHECKING:
    from torch import nn

NOTHING = Extents(*np.zeros((3, 0), np.int64))


@dataclass(frozen=True, eq=False)
class Proposal:
    """One place where a technique could be used. The solver adds proposals up, and sees nothing else."""

    use: Use
    freed: Extents  # on the device, at the moments of the survey's recording; a negative size adds memory
    cost: float  # as a share of the time of a step with no plan; one that costs nothing, or less, is taken if it can be
    is_exact: bool = True  # the job's results stay the same to the last bit
    host_bytes: int = 0  # of pinned memory
    claims: frozenset[Hashable] = frozenset()  # proposals that share a claim conflict
    needs: frozenset[Use] = frozenset()  # if there are any, one of them must be in the plan too
    is_last_resort: bool = False  # its effect cannot be foreseen


class LeftOut(NamedTuple):
    """A technique would have helped here, and cannot be used safely."""

    module: ModuleFacts | None
    sentence: str  # a whole one that gives the reason, without the module's name

    @classmethod
    def for_hazard(cls, module: ModuleFacts) -> "LeftOut":
        return cls(module, f"Such a module cannot safely run twice, since it {module.hazard}.")


class Layer(enum.IntEnum):
    """Where a technique's wrapper lies among those of one module, from the innermost."""

    SETTING = enum.auto()
    LOSS = enum.auto()
    PIECES = enum.auto()
    RECOMPUTING = enum.auto()
    COMPILING = enum.auto()
    HOST = enum.auto()
    KEEPING = enum.auto()


class Observer:
    """Learns what one technique needs from the probe, in which the job runs uncompiled."""

    def enter(self, module: "nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Hear that a module's forward begins, in training."""

    def leave(self, module: "nn.Module", result: Any) -> None:
        """Hear that this forward has returned."""

    def operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Hear that an ATen operator has run within a forward."""

    def findings(self) -> Mapping["nn.Module", Findings]:
        """Return what was learnt of each module. It comes back in ModuleFacts.findings, under the technique's key."""
        return {}

    def close(self) -> None:
        """Clean up, since the probe is over."""


class Technique(abc.ABC):
    key: str
    layer = Layer.SETTING
    is_exact = True  # False if none of its proposals is
    reshapes = False  # it changes what others would save, so the search records the job with it before adding them
    # If a job cannot run without a plan, a costly technique is used only when the others do not suffice.
    is_costly = False
    can_be_undone = False  # It is costly, but a recording with it shows what a plan with less of it would need.

    @abc.abstractmethod
    def propose(self, survey: Survey) -> Iterable[Proposal | LeftOut]: ...

    def is_exact_on(self, module: ModuleFacts | None) -> bool:
        return self.is_exact

    def leanest(self, facts: list[ModuleFacts], is_gpu: bool, host_budget: int) -> Iterable[Use]:
        """Return the uses that give the lowest peak, going by the probe alone. They are for a job with no recording."""
        return ()

    def host_bytes_of(self, use: Use, facts: list[ModuleFacts]) -> int:
        """Return how much one of its leanest uses pins."""
        return 0

    def cost_outside_modules(self, blocks: Blocks, facts: list[ModuleFacts]) -> float:
        """Return the cost of the job's work that its observer has seen, and that no module's facts include."""
        return 0

    def observer(self) -> Observer | None:
        return None


class ModuleTechnique(Technique):
    """A technique whose key is under [models.CLASS], and lists modules. A module has only one of each Layer."""

    may_name_the_model = False  # A plan names the model itself as "".
    needed_keys: tuple[str, ...] = ()  # if there are any, a module must be under one of them too

    @abc.abstractmethod
    def describe(self, modules: str) -> str:
        """Return what it does, as a command: "recompute all layers.*"."""

    def refusal(self, module: "nn.Module") -> str | None:
        """Return why it cannot be applied, as the end of "The plan names X, which ...". This changes nothing."""
        return None

    @abc.abstractmethod
    def apply(self, module: "nn.Module", entry: Entry) -> None: ...


class Setting(Technique):
    """A technique whose key is at the top of the plan, and holds for the whole process."""

    @abc.abstractmethod
    def describe(self, value: Value) -> str:
        """Return what it does, as a command."""

    def check(self, value: object) -> None:
        """Raise ValueError for a value that a plan must not have."""
        if not isinstance(value, bool):
            raise ValueError(f"{self.key} must be true or false, without quotes")

    @abc.abstractmethod
    def apply(self, value: Value) -> None:
        """Apply the setting. This may be called again with the same value, and before the script has made anything."""
