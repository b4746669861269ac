"""What the probe learns of each module, and how a plan refers to one. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

PROBED_PASSES = 3  # Three forward passes are enough for a discriminator and a generator.

Value = bool | int | float
Findings = dict[str, Any]  # which JSON can hold


class Use(NamedTuple):
    """A technique on one module or, with no model, a setting and its value."""

    key: str
    model: str = ""
    name: str = ""
    value: Value = True


class Entry(NamedTuple):
    """Where a plan names a module."""

    model: str
    name: str
    advice: str  # how to take it out


@dataclass(frozen=True)
class Function:
    file: str
    first_line: int
    last_line: int


@dataclass(frozen=True)
class Offence:
    """A trial has shown that what the plan does to this module changes the job."""

    model: str
    name: str
    hazard: str


@dataclass(frozen=True)
class ModuleFacts:
    """Sizes are the means of one call, and costs are the sums of all calls.

    A cost is time, in units of the time to move one byte.
    """

    model: str
    name: str  # "" for the model itself
    saved_bytes: int  # made within the module, and saved for backward by any operator
    boundary_bytes: int  # what recomputing keeps instead: its results if they are saved, and its inputs if they are not
    product_bytes: int  # the results of the products that backward depends on
    product_cost: float  # of those products
    elementwise_cost: float  # of the other operators that backward depends on, if none is fused
    whole_cost: float
    has_statistics: bool  # of batch norm
    hazard: str | None  # why running it a second time would change the job
    attention_bytes: int = 0  # Attention's bytes and cost are included in those of the products.
    attention_cost: float = 0.0
    has_product: bool = False  # even one that backward does not depend on
    draws_random_numbers: bool = False  # from torch's default generators, which recomputing restores
    functions: tuple[Function, ...] = ()  # that run in it, other than torch's and ours
    graph_break: str | None = None  # the file and line of one within it, which only a compiled trial can tell
    is_checkpointed: bool = False  # The job checkpoints this module itself, and no module around it.
    next_in_checkpoint: str | None = None  # the next module that saves something under the same checkpoint
    is_in_compiled_call: bool = False  # the job compiles a function or a module around it
    kind: str = ""  # the name of its class
    findings: dict[str, Findings] = field(default_factory=dict, compare=False)  # by the keys of techniques

    def is_within(self, other: "ModuleFacts") -> bool:
        return self.model == other.model and other.has_member(self.name)

    def has_member(self, name: str) -> bool:
        """Return whether the name is its own, or that of a module at any depth within it."""
        return not self.name or f"{name}.".startswith(f"{self.name}.")

    def under(self, key: str) -> Use:
        return Use(key, self.model, self.name)
