"""Starts `fit`'s trials, shows their progress, and reads what they found."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from inductor_mem._problems import InductorMemError
from inductor_mem.analysis.advice.blocks import Blocks
from inductor_mem.analysis.selection import Selection
from inductor_mem.analysis.summary import ProcessReport
from inductor_mem.analysis.views import Viewer
from inductor_mem.fitting import wording
from inductor_mem.fitting.facts import ModuleFacts
from inductor_mem.fitting.gradients import Agreement, compare
from inductor_mem.fitting.plan import Plan
from inductor_mem.fitting.search import MOST_TRIALS, may_be_to_blame
from inductor_mem.fitting.trial import Trial
from inductor_mem.fitting.watcher import Answer, Request
from inductor_mem.launch.predict.runs import Runs
from inductor_mem.launch.sandbox.tracer import Sandbox
from inductor_mem.recording.reader import read_recording
from inductor_mem.recording.records import build
from inductor_mem.report import api
from inductor_mem.report.text import printable, say
from inductor_mem.simulator import other_ranks, profiles
from inductor_mem.simulator.variation import read_notes

_MODULE = "inductor_mem.launch.fit.trial"
_UNTIMED_STEPS = 2  # These steps after the first are not timed: they record CUDA graphs, and rebuild DDP's buckets.
_LOG_LINES = 25
_ROOMY_CARD_BYTES = 1 << 42


class Trials:
    def __init__(self, request: Request, budget: int, sandbox: Sandbox) -> None:
        self._request, self._budget, self._sandbox = request, budget, sandbox
        self._runs: dict[int, Runs] = {}  # by the id of a trial's report
        self.count = 0
        # cuDNN's search takes whatever memory is free, which would hide what the job needs. The probe sets this.
        self.keep_cudnn_benchmark_off = False
        self._probed, self._plain = Answer(), Answer()

    def probe(self) -> list[ModuleFacts]:
        request = self._next("watching what each module saves and changes, uncompiled", is_probe=True)
        status, answer = self._run(request)
        self._probed = answer
        if status != 0 and not answer.has_finished_backward:
            raise self._failure(request, status)
        if status != 0:  # the probe's meaningless gradients may be the cause; if not, the next trial fails too
            say("  the job failed after its first backward pass, so only that much of it was watched")
        if not answer.backward_passes:
            raise InductorMemError("the script ran no backward pass, so there is nothing to recompute")
        if answer.uses_cudnn_benchmark and request.gpu is None:  # a simulated GPU does not search
            say("  the job sets cudnn.benchmark, which stays off until a plan is found")
            self.keep_cudnn_benchmark_off = True
        return answer.facts

    def run(self, plan: Plan, limit: int | None, is_benchmarked: bool = False) -> Trial:
        what = wording.describe_plan(plan)
        if limit is not None:
            what += ", with the budget enforced"
        if is_benchmarked:
            what += ", with cudnn.benchmark"
        request = self._next(what, limit_bytes=limit)
        if self.keep_cudnn_benchmark_off and not is_benchmarked:
            request = dataclasses.replace(request, keeps_cudnn_benchmark_off=True)
        if not plan.is_empty:
            Path(path := os.path.join(request.folder, "plan.toml")).write_text(plan.as_toml(), encoding="utf-8")
            request = dataclasses.replace(request, plan=path)
        status, answer = self._run(request)
        if not (folders := sorted(request.recording.glob("rank-*"))) or status < 0:
            raise self._failure(request, status)
        (process,) = api.analyze(folders[0]).processes
        device = max(
            process.devices,
            key=lambda each: (each.device != "cpu", bool(each.ooms), each.peak_bytes or 0),
            default=None,
        )
        # A library may try again with less, as cuDNN does. Only a failure that ends the job counts.
        ran_out = bool(device and device.ooms) and (status != 0 or not answer.backward_passes)
        has_failed = status != 0 and not ran_out and not answer.offences
        if has_failed and not may_be_to_blame(plan):
            raise self._failure(request, status)
        if process.lacks_memory or device is None or any(each.used_gpu for each in process.children):
            cause = next(iter(process.notes), "it is in child processes")
            raise InductorMemError(f"the job's memory was not all observed, so no plan can be proved: {cause}")
        (view,) = Viewer(Selection(device=device.device)).views_of(read_recording(folders[0]))
        timed = answer.step_seconds[_UNTIMED_STEPS:] if request.gpu is None else []
        agreement = Agreement(obstacle="a simulated GPU computes no values")
        if plan.is_empty:
            self._plain = max(answer, self._plain, key=lambda each: len(each.samples))
        elif request.gpu is None:
            agreement = compare(
                self._plain.samples, answer.samples, plan, self._probed.facts, self._probed.rounds_coarsely
            )
        trial = Trial(
            plan,
            process,
            device,
            Blocks(view),
            ran_out,
            step_seconds=min(timed, default=None),
            thrashes=answer.thrashes,
            is_limited=limit is not None,
            was_stopped=answer.was_stopped,
            is_benchmarked=is_benchmarked,
            agreement=agreement,
            offences=tuple(dict.fromkeys(answer.offences)) or agreement.offences,
            has_fixed_side_effects=answer.has_fixed_side_effects,
            failure=_last_error(request) if has_failed else None,
            start_seconds=answer.start_seconds,
        )
        self._runs[id(process)] = self._latest
        say(f"  {wording.describe_trial(trial, self._budget)}")
        return trial

    def settled(self, trial: Trial) -> ProcessReport:
        """Return the trial's report, once it is known which of a simulated GPU's assumptions matter."""
        if (card := trial.process.simulated) is None:
            return trial.process
        assumptions = other_ranks.against_rank_0(self._runs[id(trial.process)].settle(restarts=0))
        return dataclasses.replace(trial.process, simulated=dataclasses.replace(card, assumptions=assumptions))

    def _next(self, what: str, is_probe: bool = False, limit_bytes: int | None = None) -> Request:
        self.count += 1
        say(f"trial {self.count} of at most {MOST_TRIALS}: {what} ...")
        (folder := self._sandbox.folder / f"trial-{self.count}").mkdir()
        gpu = self._request.gpu
        if gpu is not None and limit_bytes is None:  # so that even a job that does not fit shows its peak
            roomy = dataclasses.replace(profiles.find(gpu)[1], total_bytes=_ROOMY_CARD_BYTES)
            Path(gpu := str(folder / "card.toml")).write_text(roomy.as_toml(), encoding="utf-8")
        return dataclasses.replace(
            self._request, folder=str(folder), is_probe=is_probe, limit_bytes=limit_bytes, gpu=gpu
        )

    def _run(self, request: Request) -> tuple[int, Answer]:
        with Path(request.folder, "log").open("wb") as log:
            self._latest = Runs(self._sandbox, _MODULE, request)
            status, has_timed_out, _ = self._latest.run_first(stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._sandbox.raise_if_interrupted()
        if has_timed_out:
            raise InductorMemError(f"trial {self.count} passed its time limit. Raise --time-limit")
        text = request.answer.read_text() if request.answer.exists() else ""
        answer: Answer = build(Answer, json.loads(text)) if text else Answer()
        if refusal := answer.refusal or read_notes(Path(request.folder)).refusal:
            raise InductorMemError(refusal)
        return status, answer

    def _failure(self, request: Request, status: int) -> InductorMemError:
        lines = _log_of(request).splitlines()
        for line in lines[-_LOG_LINES:]:
            print(f"  | {printable(line)}", file=sys.stderr)
        how = f"status {status}" if status >= 0 else signal.Signals(-status).name
        return InductorMemError(f"the job ended with {how} in trial {self.count}. Its last lines are above")


def _log_of(request: Request) -> str:
    return Path(request.folder, "log").read_text(errors="replace")


def _last_error(request: Request) -> str:
    errors = re.findall(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)", _log_of(request), re.MULTILINE)
    return printable(errors[-1]) if errors else "it gave no error"
