"""The process of a predicted job: a simulated GPU under the script, and an early end."""

import atexit
import contextlib
import dataclasses
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inductor_mem._import_hook import after_import
from inductor_mem._problems import JobFailed
from inductor_mem._settings import settings
from inductor_mem.launch.run.job import Job
from inductor_mem.recording.records import build
from inductor_mem.simulator import comparisons, post, pretrained, ranks, stopping
from inductor_mem.simulator.machine import MOST_DEVICES, Machine
from inductor_mem.simulator.seeding import seeded
from inductor_mem.simulator.variation import NOTES, RECORDING, VARIABLE, Notes, Variation
from inductor_mem.tracking.simulated import simulated


@dataclass(frozen=True)
class Options:
    words: list[str]
    is_module: bool
    folder: str  # of this run
    plan: str | None
    gpu: str
    ranks: int | None
    skips_weights: bool
    devices: int | None = None
    is_fast: bool = False
    steady_steps: int = 0  # 0 to run the job to its end
    rank: str | None = None  # a number, or "all"; a run has its own in its Variation
    local_ranks: int | None = None  # as a launcher gave them


class Prediction:
    def __init__(self, options: Options) -> None:
        self._options, self._pid = options, os.getpid()
        self._variation: Variation = build(Variation, json.loads(os.environ.pop(VARIABLE, "{}")))
        rank, address = self._variation.rank, os.environ.pop(post.VARIABLE, None)
        self._mailbox = post.Mailbox(build(post.Address, json.loads(address)), rank) if address else None
        self._local_ranks, words = options.local_ranks or min(options.ranks or 1, MOST_DEVICES), options.words
        if options.local_ranks:  # torchrun fills this in
            words = [each.replace("${local_rank}", str(rank % options.local_ranks)) for each in words]
        self._job = Job(words, options.is_module, os.path.join(options.folder, RECORDING), options.plan)
        self._machine = Machine(options.gpu, options.devices or self._local_ranks, options.is_fast, self._variation)
        self._machine.reads.on_endless = self._give_up
        self._steady = stopping.SteadySteps(options.steady_steps, self._variation.last_step)
        self._stack = contextlib.ExitStack()
        self._was_refused = False

    def run(self, is_eager: bool = False) -> int:
        options, stock_hook = self._options, sys.excepthook
        if options.ranks is not None:
            os.environ.update(ranks.environment(options.ranks, self._local_ranks, self._variation.rank))
        settings.cpu_allocator = "never"  # the host's memory is not that of a real run
        atexit.register(self._write_notes)  # first, so that it runs after the recording has been finished
        self._stack.enter_context(pretrained.without_weights(self._machine, options.skips_weights))
        if self._variation.watches_comparisons:
            self._stack.enter_context(comparisons.watching(self._variation.decided))
        self._stack.enter_context(seeded())
        after_import("torch", self._attach_to_torch)
        # After a refusal the error is only a consequence, and our last line names the cause.
        sys.excepthook = lambda *error: None if self._machine.refusals else stock_hook(*error)
        status = self._job.run(is_eager, says_what_is_next=False)
        if status == 0 or not self._machine.refusals:
            return status
        self._was_refused = True
        self._job.takeover.error = JobFailed(
            f"a call that the simulated GPU does not model: {self._machine.refusals[0].call}"
        )
        return 2

    def _attach_to_torch(self, torch: Any) -> None:
        from inductor_mem.simulator.uninitialized import UninitializedWeights
        from inductor_mem.tracking.tracker import tracker

        self._stack.enter_context(UninitializedWeights(self._machine.values).watching())
        assert self._machine.notices is not None
        # A library may answer the error by ending the process at once. If the job goes on, its notes replace these.
        self._machine.notices.on_refusal = lambda: self._write_notes(is_refused=True)
        if torch.distributed.is_available():
            from inductor_mem.simulator.collectives import Collectives

            handle = Collectives(self._machine.values, self._mailbox, self._machine.reads).handle
            self._stack.enter_context(ranks.faking_process_groups(self._options.ranks, self._variation.rank, handle))
        if self._options.steady_steps:
            tracker.step_listeners.append(self._steady.after_step)

    def _write_notes(self, is_refused: bool = False) -> None:
        if os.getpid() == self._pid:
            reads, steps = self._machine.reads, self._steady.stopped_after
            refusal = self._machine.refusals[0].describe() if is_refused or self._was_refused else None
            notes = Notes(reads.log, [*simulated.assumptions], steps, refusal, comparisons.seen)
            Path(self._options.folder, NOTES).write_text(json.dumps(dataclasses.asdict(notes)))

    def _give_up(self) -> None:
        self._write_notes()
        os._exit(1)


if __name__ == "__main__":
    sys.exit(Prediction(build(Options, json.loads(sys.argv[1]))).run())
