"""Loads a snapshot file, or a profiler trace, in a child process.

Even without globals, a few bytes of pickle can overflow the C stack or ask for all memory and time. The child runs
under limits, and takes the gigabytes of unpickled objects with it when it ends.
"""

import contextlib
import os
import pickle
import signal
import stat
import subprocess
import sys
from pathlib import Path

from inductor_mem.recording.contents import Recording, RecordingError
from inductor_mem.recording.progress import Progress
from inductor_mem.recording.snapshots.parsing import LARGEST_BYTES, TOO_LARGE

_CHILD = "import sys; sys.path[:] = sys.argv[2:]; import inductor_mem.recording.snapshots.parsing as p; p.serve()"
_DEATHS = {
    "SIGSEGV": "is nested too deeply to be a snapshot",
    "SIGBUS": "is nested too deeply to be a snapshot",
    "SIGXCPU": "takes far longer to unpickle than any snapshot of its size",
    "SIGKILL": "could not be read: the system killed the reader, probably for lack of memory",
}


def load_snapshot(path: Path, progress: Progress) -> Recording:
    try:
        file = path.open("rb", buffering=0)
    except OSError as error:
        raise RecordingError(f"{path}: {error.strerror}") from error
    with file:
        status = os.fstat(file.fileno())
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        if size > LARGEST_BYTES:
            raise RecordingError(f"{path} {TOO_LARGE}")
        command = [sys.executable, "-c", _CHILD, str(path), *filter(None, map(str, sys.path)), os.getcwd()]
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # its buffers would count against the limit
        with subprocess.Popen(
            command, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
        ) as child:
            try:
                while (output := _output_within(child, seconds=0.1)) is None:
                    progress(0.9 * file.tell() / size if size else 0)  # the child shares the file's position
            finally:
                child.kill()
    if child.returncode != 0:
        raise RecordingError(f"{path} {_cause_of_death(child.returncode, output[1])}")
    result = pickle.loads(output[0])  # written by our own code
    if not isinstance(result, Recording):
        raise RecordingError(result)
    return result


def _output_within(child: subprocess.Popen[bytes], seconds: float) -> tuple[bytes, bytes] | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        return child.communicate(timeout=seconds)
    return None


def _cause_of_death(status: int, errors: bytes) -> str:
    if status < 0 and signal.Signals(-status).name in _DEATHS:
        return _DEATHS[signal.Signals(-status).name]
    last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
    return f"could not be read: {last_line or f'the reader ended with status {status}'}"
