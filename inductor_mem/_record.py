"""record(), which turns tagging on for a block of code and writes what happens in it to a folder."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from inductor_mem import _problems
from inductor_mem._signals import ignoring, own
from inductor_mem.backend import dynamo_watch
from inductor_mem.compat import patches
from inductor_mem.compat.untraced import untraced
from inductor_mem.recording import claims, folders
from inductor_mem.recording.children import Child
from inductor_mem.tracking import label_updates, switch
from inductor_mem.tracking.keepers.looker import Looker
from inductor_mem.tracking.recordings.recorder import Recorder
from inductor_mem.tracking.tracker import tracker

_awaiting_rank: list["OpenRecording"] = []


@untraced
def record(path: str | os.PathLike[str]) -> "OpenRecording":
    """Return a context manager, which is also a decorator, that records the code within it to the folder `path`.

    Allocations are labelled, and are written as they happen, along with CUDA graph decisions. A recording that is
    already in the folder moves to ``path/earlier-N``.
    """
    return OpenRecording(path, may_await_rank=True)


class OpenRecording(contextlib.ContextDecorator):
    def __init__(
        self, path: str | os.PathLike[str], children: Callable[[], list[Child]] = list, may_await_rank: bool = False
    ) -> None:
        """With `may_await_rank`, a recording that starts before the process group later moves to its rank's folder.

        `run` leaves that off, because it starts another recording when its process becomes a rank.
        """
        self._path = path
        self._children = children
        self._may_await_rank = may_await_rank
        self._recorder: Recorder | None = None

    def _recreate_cm(self) -> "OpenRecording":
        return record(self._path)  # for each call of a decorated function

    @untraced
    def __enter__(self) -> None:
        run_folder, place = Path(self._path).absolute(), _current_place()
        folders.check_destination(run_folder, place.rank)
        awaits_rank = self._may_await_rank and _lacks_process_group() and folders.awaits_rank()
        with contextlib.ExitStack() as undo:
            undo.enter_context(switch.held_on())
            undo.enter_context(dynamo_watch.watching())
            label_updates.label_everything()
            tracker.looker = Looker(tracker.labels)
            self._recorder, self._run_folder = _start(run_folder, place, awaits_rank), run_folder
            if awaits_rank:
                undo.enter_context(patches.SET_DEFAULT_GROUP.applied(_give_ranks))
                _awaiting_rank.append(self)
            self._undo = undo.pop_all()

    @untraced
    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._undo:
            self.take_rank(_current_place())
            if self._recorder is not None and self._recorder.is_writing():
                # This comes first, since going through the objects copies the pages that forked workers share.
                tracker.loader_watch.account_at_end()
                label_updates.label_everything()
                if tracker.tagging is not None:
                    tracker.looker.look_now(tracker.tagging, "end")
                self._recorder.finish(_failure(error), self._children())
                if (moved_to := self._recorder.path.parent).name.startswith("earlier-"):
                    taken = f"another recording took over {self._run_folder} while this one was being written"
                    print(f"inductor-mem: {taken}. This one is in {moved_to}", file=sys.stderr)

    def take_rank(self, place: folders.Place) -> None:
        """Move a recording that awaits its rank into that rank's folder, with all that it has so far."""
        if self not in _awaiting_rank:
            return
        _awaiting_rank.remove(self)
        if (recorder := self._recorder) is None or not recorder.is_writing():
            return
        try:
            folders.check_destination(self._run_folder, place.rank)
            displaced = _make_room(self._run_folder, place, recorder.process.started_unix_ns)
            process = dataclasses.replace(recorder.process, **place._asdict(), displaced=displaced)
            with tracker.lock:
                recorder.write([process])
            recorder.path.rename(folders.process_folder(self._run_folder, place.rank))
        except own(OSError) as error:
            message = f"the recording of rank {place.rank} stays in {recorder.path}: {error.strerror or error}."
            _problems.report_problem(f"recording {self._run_folder}", message, error)


def _give_ranks(stock: Callable[[Any], None], group: Any) -> None:
    stock(group)
    for recording in list(_awaiting_rank) if group is not None else ():
        with _problems.contained("filing the recording under its rank"):
            recording.take_rank(folders.Place(group.rank(), group.size()))


def _lacks_process_group() -> bool:
    return torch.distributed.is_available() and not torch.distributed.is_initialized()


def _current_place() -> folders.Place:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return folders.Place(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return folders.launched_place()


def _make_room(run_folder: Path, place: folders.Place, waiting_since_ns: int | None = None) -> str | None:
    """Free this rank's folder. If another job wrote to it while we were recording, return where that was moved."""
    earlier = folders.make_room(run_folder, place)
    if earlier is None or not (moved := folders.process_folder(earlier, place.rank)).exists():
        return None
    written_ns = (moved / folders.METADATA_FILE).stat().st_mtime_ns
    is_concurrent = claims.is_claimed(moved) or (waiting_since_ns is not None and written_ns > waiting_since_ns)
    return earlier.name if is_concurrent else None


def _start(run_folder: Path, place: folders.Place, awaits_rank: bool) -> Recorder | None:
    with ignoring(OSError):  # another rank may be moving them too
        if killed := [each for each in folders.waiting_folders(run_folder) if not claims.is_claimed(each)]:
            folders.move_aside(killed, "earlier")
    try:
        if awaits_rank:
            return Recorder(tracker.tagging, folders.waiting_folder(run_folder), place, None)
        displaced = _make_room(run_folder, place)
        return Recorder(tracker.tagging, folders.process_folder(run_folder, place.rank), place, displaced)
    except own(OSError) as error:
        message = f"nothing is recorded: cannot write to {run_folder} ({error.strerror}). Choose another folder."
        _problems.report_problem(f"recording {run_folder}", message, error)
        return None


def _failure(error: BaseException | None) -> str | None:
    if isinstance(error, SystemExit):
        return f"exit status {error.code}"[:300] if error.code not in (None, 0) else None
    return None if error is None else _problems.summary_of(error)
