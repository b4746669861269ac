"""Runs a script or a module as python itself would.

runpy takes the program's ``__main__`` away again when its last line has run, which breaks the threads and exit
handlers that it leaves behind.
"""

import builtins
import importlib.machinery
import importlib.util
import os
import shutil
import sys
import types

from inductor_mem._problems import InductorMemError, JobFailed, summary_of

_LOADERS = (__file__, "<frozen importlib")


class Program:
    def __init__(self, words: list[str], is_module: bool) -> None:
        self._words = words
        self._is_module = is_module
        self.error: BaseException | None = None  # the error that ended the program
        name = words[0]
        if is_module:
            self._set_first_path(os.getcwd())
            package = name.partition(".")[0]  # looking for the rest would already run the package
            if not package or importlib.util.find_spec(package) is None:
                raise InductorMemError(f"no module named {name!r}")
        elif os.path.isfile(name):
            self._set_first_path(os.path.dirname(os.path.realpath(name)))
        elif shutil.which(name):
            raise InductorMemError(
                f"{name} is a program, and not a script. Put train.py in its place, or to record under a launcher, "
                "have that start `-m inductor_mem run train.py`"
            )
        else:
            raise InductorMemError(f"{name}: {'not a file' if os.path.exists(name) else 'no such script'}")

    def run(self) -> int:
        """Return the exit status."""
        try:
            main, code = self._load_module() if self._is_module else self._load_script()
            vars(main)["__builtins__"] = builtins
            sys.modules["__main__"] = main
            exec(code, vars(main))
        except SystemExit as request:
            self.error = SystemExit(request.code)
            if request.code is None or isinstance(request.code, int):
                return request.code or 0
            print(request.code, file=sys.stderr)
            return 1
        except Exception as error:
            frames = error.__traceback__
            while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_LOADERS):
                frames = frames.tb_next
            # Keep only a summary, because the error's frames hold the script's tensors.
            self.error = JobFailed(summary_of(error))
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            return 1
        except BaseException as error:  # Ctrl-C, which Python must see to die by the signal
            self.error = JobFailed(summary_of(error))
            raise
        return 0

    @staticmethod
    def _set_first_path(folder: str) -> None:
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = folder

    def _load_script(self) -> tuple[types.ModuleType, types.CodeType]:
        sys.argv = self._words
        main = types.ModuleType("__main__")
        main.__file__ = os.path.abspath(self._words[0])
        main.__loader__ = loader = importlib.machinery.SourceFileLoader("__main__", main.__file__)
        return main, loader.source_to_code(loader.get_data(main.__file__), main.__file__)

    def _load_module(self) -> tuple[types.ModuleType, types.CodeType]:
        name, *arguments = self._words
        sys.argv = ["-m", *arguments]
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            name = f"{name}.__main__"
            spec = importlib.util.find_spec(name)
        code = spec.loader.get_code(name) if spec is not None else None  # type: ignore[union-attr]
        if spec is None or code is None:
            print(f"inductor-mem: no module named {name!r}", file=sys.stderr)
            sys.exit(2)
        main = importlib.util.module_from_spec(spec)
        main.__name__ = "__main__"
        sys.argv[0] = spec.origin or name
        return main, code
