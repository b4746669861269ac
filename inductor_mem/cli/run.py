"""inductor-mem run"""

import argparse
import atexit
import contextlib
import functools
import os
import shlex
import sys
import warnings
from pathlib import Path
from typing import Any

import inductor_mem
from inductor_mem._problems import InductorMemError, contained, reported
from inductor_mem.cli.import_hook import after_import
from inductor_mem.cli.program import Program
from inductor_mem.recording import folders


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="record an unchanged script, with its torch.compile calls on our backend",
        usage="%(prog)s [-o PATH] [--eager] (script.py | -m module) [args]",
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
    program = Program(words, is_module=arguments.module is not None)
    output = Path(arguments.output).absolute()
    try:
        folders.check_destination(output, folders.launched_rank())
        repr(inductor_mem.config)  # reads every INDUCTOR_MEM_* variable
    except (OSError, ValueError) as error:
        raise InductorMemError(str(error)) from error

    # Not before the script imports torch: it may first set CUDA_VISIBLE_DEVICES, or allocator settings.
    after_import("torch", functools.partial(_take_over, output, arguments.output, arguments.eager))
    pid = os.getpid()
    status = program.run()
    if "torch" not in sys.modules and os.getpid() == pid:
        print("inductor-mem: nothing was recorded, because the script never imported torch", file=sys.stderr)
    return status


def _take_over(output: Path, as_typed: str, eager: bool, torch: Any) -> None:
    (_stop_compiling if eager else _compile_with_our_backend)(torch)
    recording = contextlib.ExitStack()
    with contained("starting the recording"):
        recording.enter_context(inductor_mem.record(output))
        # At exit, so that the script's threads and its own exit handlers are recorded too.
        atexit.register(_finish, recording, output, as_typed, os.getpid())
        if eager:
            from inductor_mem.tracking.eager import labelling

            recording.enter_context(labelling())


def _stop_compiling(torch: Any) -> None:
    """torch.compile still returns its wrapper, so the script's state dicts keep their keys."""
    torch.compiler.set_stance("force_eager")
    warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")


def _compile_with_our_backend(torch: Any) -> None:
    stock_compile = torch.compile

    @functools.wraps(stock_compile)
    def compile(*args: Any, **kwargs: Any) -> Any:
        default = getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
        if (kwargs.get("backend") or default) == "inductor":
            kwargs["backend"] = "inductor_mem"
        return stock_compile(*args, **kwargs)

    torch.compile = compile


def _finish(recording: contextlib.ExitStack, output: Path, as_typed: str, pid: int) -> None:
    if os.getpid() == pid:
        recording.close()
        if f"recording {output}" not in reported:  # else a warning has said why there is nothing
            print(f"inductor-mem: recorded. Next: inductor-mem report {shlex.quote(as_typed)}", file=sys.stderr)
