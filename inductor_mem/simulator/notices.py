"""Turns what the simulated GPU makes up, or refuses, into assumptions with their lines."""

import sys
import threading
from types import FrameType
from typing import NamedTuple

from inductor_mem._problems import contained
from inductor_mem.compat import landmarks, source_files
from inductor_mem.compat.untraced import never_compiled
from inductor_mem.recording.simulation import UNMODELLED_CALL, Assumption
from inductor_mem.simulator import value_uses
from inductor_mem.simulator.frames import lines_of, outward
from inductor_mem.simulator.library import Library, Notice
from inductor_mem.simulator.saved_values import SavedValues
from inductor_mem.tracking.simulated import simulated

# A read in these files only makes text, or a file that `predict` keeps away from the user's.
_ONLY_SHOWING = (source_files.TENSOR_PRINTING, source_files.SERIALIZATION, "safetensors/torch.py")
_TIMED_CHOICES = {
    source_files.PADDING_CHOICE: "Inductor times whether to pad a matrix product, and padding makes copies. The times "
    "were modelled on an H100, and a close choice can go either way. TORCHINDUCTOR_SHAPE_PADDING=0 removes the choice.",
    source_files.KERNEL_CHOICE: "max-autotune chooses kernels by timing, so a real card may choose others.",
}
# These time how best to launch a kernel, and set its arguments aside meanwhile. Neither changes the job.
_KERNEL_TUNERS = (source_files.LAUNCH_TUNING, "triton/runtime/autotuner.py")
_CUDNN_BENCHMARK = (
    "cudnn.benchmark chooses algorithms by timing, so a real card may choose some with larger workspaces."
)
_HOLLOW = "hollow"  # the text of a made-up read on the host
_WITHOUT_CUDNN = (
    "With torch.backends.cudnn.enabled=False torch uses kernels of its own, which are modelled but need other amounts "
    "of memory than cuDNN's"
)
_LIBRARIES = {
    "cufft": "cuFFT",
    "cusolver": "cuSOLVER",
    "cusparse": "cuSPARSE",
    "cublas": "cuBLAS",
    "cudnn": "cuDNN",
    "curand": "cuRAND",
    "nccl": "NCCL",
}


class Refusal(NamedTuple):
    call: str  # what was called, and where
    way_out: str  # a sentence to follow another, with the full stop between them; empty if there is none


class Notices:
    def __init__(self, library: Library, saved: SavedValues) -> None:
        self._library, self._saved = library, saved
        self._handled: set[object] = set()
        self.refusals: list[Refusal] = []

    def clear(self) -> None:
        self._handled.clear()
        self.refusals.clear()

    @never_compiled
    def observe(self, notice: int, text: bytes) -> None:
        # Backward's thread has no frames of its own. The main thread is then waiting in the call that started it.
        frames = list(outward(sys._getframe().f_back or sys._current_frames().get(threading.main_thread().ident or 0)))
        key = (notice, text, *((each.f_code, each.f_lasti) for each in frames))
        if frames and key not in self._handled:
            self._handled.add(key)
            with contained("noting what the simulated GPU made up"):
                self._handle(Notice(notice), text.decode(errors="replace"), frames)

    def _handle(self, notice: Notice, text: str, frames: list[FrameType]) -> None:
        files = [each.f_code.co_filename for each in frames]
        lines = [landmarks.Line(*each) for each in lines_of(frames)]
        line, users = landmarks.telling_lines(lines)

        def assume(code: str, message: str, needs_allowance: bool = False) -> None:
            simulated.assume(Assumption(code, message, line.source(), users and users.source(), needs_allowance))

        def is_within(ending: str) -> bool:
            return any(each.endswith(ending) for each in files)

        if notice is Notice.ESTIMATE:
            simulated.assume(Assumption("estimate", f"{text}."))
        elif notice is Notice.REFUSAL and text.startswith("cupti"):
            simulated.assume(Assumption("no_profiler", "The profiler sees no work on a simulated GPU."))
        elif notice is Notice.REFUSAL:
            library = next((f" of {name}" for start, name in _LIBRARIES.items() if text.startswith(start)), "")
            way_out = f". {_WITHOUT_CUDNN}" * text.startswith("cudnn")
            self.refusals.append(Refusal(f"{text}{library}, used at {(users or line).source()}", way_out))
            assume(UNMODELLED_CALL, f"{text}{library} is not modelled, and returned an error{way_out}.", True)
        elif notice is Notice.MADE_UP_TIME and (chooser := next(filter(is_within, _TIMED_CHOICES), None)):
            simulated.assume(Assumption("timed_choice", _TIMED_CHOICES[chooser]))
        elif any(map(is_within, _KERNEL_TUNERS)):
            return
        elif text == _HOLLOW and is_within(source_files.WEIGHT_INITIALIZATION):
            return  # it looks at weights only to choose other weights
        elif notice is Notice.MADE_UP_TIME and files[0].endswith(source_files.DATA_PARALLEL):
            return  # DDP's own statistics
        elif notice is Notice.MADE_UP_TIME and self._library.is_in_operation():
            simulated.assume(Assumption("timed_choice", _CUDNN_BENCHMARK))
        else:
            what = "time" if notice is Notice.MADE_UP_TIME else "value"
            what += " of a weight that was left uninitialized on the host" * (text == _HOLLOW)
            self._saved.note_made_up(is_serialized=is_within(source_files.SERIALIZATION))
            if any(map(is_within, _ONLY_SHOWING)) or _is_formatting(frames[0]) or value_uses.is_only_shown(frames[0]):
                assume("made_up_value", f"A made-up {what} was read, and only printed, logged or saved.")
            else:
                # A library's line is best judged by its function, and its file's name may also be one of the user's.
                is_own = line is lines[0] and users is None
                inside = "" if is_own else f" in {lines[0].function} of {'/'.join(files[0].split('/')[-2:])}"
                assume(
                    "made_up_value",
                    f"A made-up {what} was read{inside}, and may have decided a size or a branch.",
                    True,
                )


def _is_formatting(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__format__" and frame.f_code.co_filename.endswith(source_files.TENSOR)
