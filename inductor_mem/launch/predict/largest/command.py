"""What `predict --largest` does: it predicts one value after another, and shows the answers."""

import contextlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from inductor_mem._problems import InductorMemError
from inductor_mem._sizes import format_size
from inductor_mem.analysis.timeline.spans import Timeline
from inductor_mem.launch.predict.largest import answers
from inductor_mem.launch.predict.largest.answers import Answer, Run
from inductor_mem.launch.predict.largest.requests import Requests
from inductor_mem.launch.predict.largest.search import Card, Outcome, Trial, next_value
from inductor_mem.recording.reader import read_recording
from inductor_mem.report import api, prediction
from inductor_mem.report.text import printable, say
from inductor_mem.simulator import build, profiles

PLACE = "{}"
_INTERRUPTED = [128 + each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
_SHOWN_LINES = 20
_SAME, _FALLEN = 0.99, 0.5  # as shares of a smaller value's peak
_PADDING = 1.1
_HINT = "The script must use the value, and have enough data to fill such a batch"

Predict = Callable[[str, int, str], int]
"""Takes a card, a value and the path of the recording, and returns the status."""


class _Interrupted(Exception):
    """A run was interrupted. The argument is the command's status."""


def check_place(words: Sequence[str]) -> None:
    if (count := sum(each.count(PLACE) for each in words)) == 0:
        raise InductorMemError("--largest needs {} among the script's arguments, as in train.py --batch-size {}")
    if count > 1:
        raise InductorMemError(f"--largest varies one value, but {{}} is among the script's arguments {count} times")


def cards_in(text: str) -> list[Card]:
    """Return the cards in a list with commas. A profile's path may have a comma too, so that is tried first."""
    names = [text] if os.path.isfile(text) else [each.strip() for each in text.split(",")]
    found = {profiles.find(name)[1]: name for name in names}
    return [Card(name, each.total_bytes - each.context_bytes, each.checked_on_hardware) for each, name in found.items()]


def find_largest(cards: Sequence[Card], values: range, predict: Predict, is_json: bool) -> int:
    """Return the command's status."""
    build.build()
    try:
        found = search(cards, values, lambda card, value: _run(card, value, predict))
    except (_Interrupted, KeyboardInterrupt) as error:
        say("cannot tell which value is the largest: predict was interrupted")
        return int(error.args[0]) if error.args else _INTERRUPTED[0]
    if is_json:
        print(json.dumps(answers.as_json(found, values), indent=2))
    else:
        answers.show(found)
    return 0 if any(each.largest for each in found) else 1


def search(cards: Sequence[Card], values: range, run: Callable[[Card, int], Run]) -> list[Answer]:
    runs: list[Run] = []
    found = []
    for card in cards:
        start = len(runs)
        while (value := next_value(card, values, [each.trial for each in runs])) is not None:
            say(f"{card.gpu}, run {len(runs) - start + 1}: trying {value} ...")
            runs.append(last := run(card, value))
            peak = f", with a peak of {format_size(last.trial.peak_bytes)}" if last.trial.is_whole else ""
            say(f"{card.gpu}: {answers.outcome_of(last)}{peak}")
            _refuse_idle_value(last.trial, [each.trial for each in runs], values)
        found.append(Answer(card, runs[start:]))
    return found


def _refuse_idle_value(last: Trial, trials: Sequence[Trial], values: range) -> None:
    """Raise if the job's memory does not depend on the value.

    The end of the range is no answer if the job took no notice of it, or had too little data for such a batch.
    """
    if not last.is_whole:
        return
    own = [each for each in trials if each.card == last.card and each.is_whole and each.value < last.value]
    is_end, least = last.value == values[-1], min((each.peak_bytes for each in own), default=0)
    for other in own:
        peak, ratio = (
            f"the peak is {format_size(other.peak_bytes)} with {other.value}",
            last.value / max(other.value, 1),
        )
        if is_end:  # Near values may be padded to one size.
            is_first = other.value <= max(values[0], 2)
            has_fallen = (is_first or ratio >= 2) and last.peak_bytes < _SAME * other.peak_bytes
            should_differ = is_first or ratio >= _PADDING
        else:  # So may small ones, until the memory has once grown.
            has_fallen = ratio >= 2 and last.peak_bytes < _FALLEN * other.peak_bytes
            should_differ = ratio >= 2 and other.peak_bytes > least
        if has_fallen:
            now = f"{format_size(last.peak_bytes)} with {last.value}"
            raise InductorMemError(f"the memory does not grow with the value: {peak}, and {now}. {_HINT}")
        has_same_sizes = {*last.requests.sizes.values()} == {*other.requests.sizes.values()}
        if should_differ and last.peak_bytes == other.peak_bytes and has_same_sizes:
            raise InductorMemError(f"the value does not change the memory: {peak} and with {last.value}. {_HINT}")


def _run(card: Card, value: int, predict: Predict) -> Run:
    with tempfile.TemporaryDirectory(prefix="inductor-mem-", ignore_cleanup_errors=True) as folder:
        output, log = Path(folder, "predicted.imem"), Path(folder, "log")
        with _writing_to(log):
            status = predict(card.gpu, value, str(output))
        if status in _INTERRUPTED:
            raise _Interrupted(status)
        *printed, last = log.read_text(errors="replace").splitlines() or [""]
        last = last.removeprefix("inductor-mem: ")
        ranks = (_read(card, value, each) for each in output.glob("rank-*"))
        run = max(ranks, key=_severity, default=_without_result(card, value, last))
    if run.trial.outcome == "no result":
        for line in [each for each in printed if not each.startswith("inductor-mem: ")][-_SHOWN_LINES:]:
            print(printable(line), file=sys.stderr)
        if status == 2:  # the script has refused its arguments, or needs what is not modelled
            raise InductorMemError(f"with {value}, {last}")
    return run


def _read(card: Card, value: int, folder: Path) -> Run:
    (process,) = api.analyze(folder).processes
    assert process.simulated is not None
    gpu, said = prediction.fullest_gpu(process), prediction.as_json(process)
    if gpu is None or prediction.lack_of_a_result(process, gpu):
        return _without_result(card, value, said["conclusion"])
    is_close = prediction.close_call(process.simulated, gpu)
    outcome: Outcome = "ran out" if gpu.ooms else "close call" if is_close else "room"
    recording = read_recording(folder)
    (timeline,) = (Timeline.of(recording, log) for log in recording.devices if log.name == gpu.device)
    codes = frozenset(each.code for each in process.simulated.assumptions)
    margin = prediction.workspace_margin(process.simulated)
    trial = Trial(card, value, outcome, gpu.peak_bytes or 0, Requests.of(timeline, card.room), codes, margin)
    return Run(trial, said["verdict"], said["conclusion"], gpu.peak_reserved_bytes or 0)


def _without_result(card: Card, value: int, conclusion: str) -> Run:
    return Run(Trial(card, value, "no result", 0, Requests({}, [], [])), prediction.CANNOT_TELL, conclusion)


def _severity(run: Run) -> tuple[int, int]:
    return ("room", "close call", "no result", "ran out").index(run.trial.outcome), run.reserved_bytes


@contextlib.contextmanager
def _writing_to(log: Path) -> Iterator[None]:
    """Send the output of this process and of the job to a file. The job gets no input, as nobody would see a prompt."""
    with contextlib.ExitStack() as stack:
        nothing, file = stack.enter_context(open(os.devnull, "rb")), stack.enter_context(log.open("ab"))
        for number, target in enumerate((nothing, file, file)):
            stack.callback(os.close, saved := os.dup(number))
            stack.callback(os.dup2, saved, number)
            os.dup2(target.fileno(), number)
        yield
