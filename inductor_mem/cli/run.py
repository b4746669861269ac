"""inductor-mem run"""

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from inductor_mem._config import config
from inductor_mem._problems import InductorMemError
from inductor_mem.launch.program import Program
from inductor_mem.launch.takeover import Plan, Takeover, stop_following
from inductor_mem.recording import claims, folders


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="record an unchanged script, with its torch.compile calls on our backend",
        usage="%(prog)s [-o PATH] [--eager] (script.py | -m module | torchrun) [args]",
        allow_abbrev=False,
    )
    parser.add_argument("-o", "--output", default="run.imem", metavar="PATH", help="default: %(default)s")
    parser.add_argument("--eager", action="store_true", help="compile nothing, and label eager code instead")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    parser.set_defaults(handler=_run)


def _run(arguments: argparse.Namespace) -> int:
    words = [*(arguments.module or ()), *arguments.script]  # argparse ends the share of -m at a "--"
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise InductorMemError("run needs a script, or -m and a module")
    is_module = arguments.module is not None
    if words[0] == "torchrun" and not is_module and not os.path.exists(words[0]):
        words[0], is_module = "torch.distributed.run", True
    program = Program(words, is_module)
    output = Path(arguments.output).absolute()
    try:
        folders.check_destination(output, folders.launched_place().rank)
        repr(config)  # reads every INDUCTOR_MEM_* variable
    except (OSError, ValueError) as error:
        raise InductorMemError(str(error)) from error
    # Now, because a job that records nothing must not leave an earlier one's recording to be checked in its place.
    place = folders.launched_place()
    if not claims.is_claimed(folders.process_folder(output, place.rank)):
        with contextlib.suppress(OSError):  # the recording warns of a folder that cannot be written
            folders.make_room(output, place)

    is_torchrun = is_module and words[0] in ("torch.distributed.run", "torch.distributed.launch")
    stop_following()
    pid = os.getpid()
    takeover = Takeover(Plan(str(output), arguments.output, arguments.eager, pid, is_torchrun))
    takeover.pass_on()
    try:
        status = program.run()
    finally:
        takeover.error = program.error
    if is_torchrun and os.getpid() == pid and _has_ranks(output):  # here, since rank 0 may have been killed
        takeover.say_what_is_next()
    if "torch" not in sys.modules and os.getpid() == pid and not _has_ranks(output):
        print("inductor-mem: nothing was recorded, because the script never imported torch", file=sys.stderr)
    return status


def _has_ranks(run_folder: Path) -> bool:
    return any(run_folder.glob("rank-*"))
