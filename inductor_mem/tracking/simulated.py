"""Whether this process's GPU is simulated, and what was assumed so far. Recordings copy both. Imports no torch."""

from dataclasses import dataclass, field

from inductor_mem.recording.simulation import Assumption, SimulatedGpu, Simulation, with_assumptions


@dataclass
class Simulated:
    gpu: SimulatedGpu | None = None
    assumptions: dict[Assumption, None] = field(default_factory=dict)  # a set that keeps its order

    def assume(self, assumption: Assumption) -> None:
        self.assumptions[assumption] = None

    def so_far(self) -> Simulation | None:
        return with_assumptions(self.gpu, self.assumptions)


simulated = Simulated()
