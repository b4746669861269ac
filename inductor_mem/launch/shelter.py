"""Keeps what a predicted job writes, with its made-up weights and losses, away from the user's files.

A file that was there before is never changed, renamed or deleted: the job works on a copy in the shelter, and reads
that from then on. A new file is written in its place, so that the job can list and find it, and is moved to the shelter
at the end. This covers Python's own file functions, SQLite, torch.save and safetensors. Imports no torch.
"""

import contextlib
import errno
import functools
import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from inductor_mem.compat import patches
from inductor_mem.compat.untraced import never_compiled

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGING_EVENTS = {"open", "os.rename", "os.remove", "os.truncate"}


class Shelter:
    def __init__(self, folder: Path, unprotected: Iterable[Path]) -> None:
        self.folder = folder
        self._unprotected = tuple(
            os.path.join(os.path.realpath(each), "") for each in (folder, Path("/dev"), Path("/proc"), *unprotected)
        )
        self._new: set[str] = set()  # files and folders, with all that is in them
        self._copies: dict[str, str] = {}
        self._thread = threading.local()
        self._is_active = False

    @contextlib.contextmanager
    def protecting(self) -> Iterator[None]:
        replacements: dict[Callable[..., Any], tuple[patches.Patch, ...]] = {
            self._open: patches.OPENING,
            self._open_descriptor: (patches.OPEN_DESCRIPTOR,),
            self._make_folder: patches.MAKING_FOLDERS,
            self._rename: patches.RENAMING,
            self._delete: patches.DELETING,
            self._link: patches.LINKING,
            self._connect: patches.DATABASES,
            functools.partial(self._save, 0): (patches.TORCH_SAVE,),
            functools.partial(self._save, 1): (patches.SAFETENSORS_SAVE,),
        }
        with contextlib.ExitStack() as stack:
            for replacement, targets in replacements.items():
                for each in targets:
                    stack.enter_context(each.applied(functools.partial(self._unless_ours, replacement)))
            sys.addaudithook(self._refuse_other_ways)  # which cannot be removed again
            self._is_active = True
            stack.callback(setattr, self, "_is_active", False)
            yield

    def collect(self) -> list[str]:
        """Move the new files here, and return the paths at which the job meant to write."""
        moved = []
        for path in sorted(self._new):
            if os.path.lexists(path):
                shutil.move(path, self._place_for(path))
                moved.append(path)
        return sorted({*moved, *self._copies})

    def _unless_ours(
        self, replacement: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(self._thread, "is_busy", False):
            return stock(*args, **kwargs)
        self._thread.is_busy = True
        try:
            return replacement(stock, *args, **kwargs)
        finally:
            self._thread.is_busy = False

    @never_compiled
    def _refuse_other_ways(self, event: str, args: tuple[Any, ...]) -> None:
        """Python also reports calls that go around our patches, such as io.FileIO. Those can only be refused."""
        if event not in _CHANGING_EVENTS or not self._is_active or getattr(self._thread, "is_busy", False):
            return
        if event == "open" and not args[2] & _WRITING:
            return
        for path in args[: 1 + (event == "os.rename")]:
            if (whole := self._protected(path)) is not None and os.path.isfile(whole):
                raise PermissionError(errno.EACCES, "inductor-mem predict keeps this file from being changed", path)
            if whole is not None and not os.path.lexists(whole):
                self._new.add(whole)

    def _protected(self, path: Any, folder: int | None = None, follows_link: bool = True) -> str | None:
        """The whole path, or None if the job may do with it as it likes."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        given = os.path.join("" if folder is None else f"/proc/self/fd/{folder}", os.fsdecode(path))
        parent, name = os.path.split(given.rstrip("/"))
        whole = os.path.realpath(given) if follows_link else os.path.join(os.path.realpath(parent), name)
        is_free = f"{whole}/".startswith(self._unprotected) or "/__pycache__" in whole
        return None if is_free or not self._new.isdisjoint((whole, *map(str, Path(whole).parents))) else whole

    def _place_for(self, path: str) -> str:
        place = self.folder / path.lstrip("/")
        place.parent.mkdir(parents=True, exist_ok=True)
        return str(place)

    def _for_writing(self, path: Any, keeps_contents: bool, folder: int | None = None) -> Any:
        if (whole := self._protected(path, folder)) is None:
            return path
        if not os.path.exists(whole):
            self._new.add(whole)
        elif whole not in self._copies and stat.S_ISREG(os.stat(whole).st_mode):
            self._copies[whole] = self._place_for(whole)
            shutil.copyfile(whole if keeps_contents else os.devnull, self._copies[whole])
        return self._copies.get(whole, path)

    def _for_reading(self, path: Any, folder: int | None = None) -> Any:
        return self._copies.get(self._protected(path, folder) or "", path) if self._copies else path

    def _open(self, stock: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is not None:  # it gets to choose the file, through os.open
            self._thread.is_busy = False
        else:
            file = self._for_writing(file, "w" not in mode) if set(mode) & set("wax+") else self._for_reading(file)
        return stock(file, mode, *args, **kwargs)

    def _open_descriptor(self, stock: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        folder = kwargs.get("dir_fd")
        if flags & _WRITING:
            return stock(self._for_writing(path, not flags & os.O_TRUNC, folder), flags, *args, **kwargs)
        return stock(self._for_reading(path, folder), flags, *args, **kwargs)

    def _save(self, place: int, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return stock(*args[:place], self._for_writing(args[place], False), *args[place + 1 :], **kwargs)

    def _connect(self, stock: Callable[..., Any], database: Any, *args: Any, **kwargs: Any) -> Any:
        if os.fsdecode(database).startswith("file:"):  # an address with options
            address, mark, options = os.fsdecode(database).removeprefix("file:").partition("?")
            return stock(f"file:{self._for_writing(address, True)}{mark}{options}", *args, **kwargs)
        return stock(self._for_writing(database, True), *args, **kwargs)

    def _make_folder(self, stock: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        whole = self._protected(path, kwargs.get("dir_fd"))
        stock(path, *args, **kwargs)
        if whole is not None and not any(each.startswith(f"{whole}/") for each in self._unprotected):
            self._new.add(whole)

    def _link(self, stock: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        whole = self._protected(dst, kwargs.get("dir_fd"), follows_link=False)
        if whole is None or not os.path.lexists(whole):  # the job may think that it has deleted an older one
            stock(src, dst, *args, **kwargs)
            self._new.update(filter(None, [whole]))

    def _delete(self, stock: Callable[..., Any], path: Any, *, dir_fd: int | None = None) -> None:
        whole = self._protected(path, dir_fd, follows_link=False)
        if whole is None or not os.path.lexists(whole):
            stock(path, dir_fd=dir_fd)

    def _rename(self, stock: Callable[..., Any], src: Any, dst: Any, **folders: int | None) -> None:
        source = self._protected(src, folders.get("src_dir_fd"), follows_link=False)
        target = self._protected(dst, folders.get("dst_dir_fd"), follows_link=False)
        is_taken = target is not None and os.path.lexists(target)
        if not is_taken and (source is None or not os.path.lexists(source)):
            stock(src, dst, **folders)
            return self._new.update(filter(None, [target]))
        if target is None or not is_taken:
            self._new.update(filter(None, [target]))
            place = os.fsdecode(dst)
        else:
            place = self._copies[target] = self._place_for(target)
        if os.path.lexists(place):
            shutil.rmtree(place) if stat.S_ISDIR(os.lstat(place).st_mode) else os.unlink(place)
        if source is None:
            shutil.move(src, place)
        elif os.path.isdir(source):
            os.symlink(source, place)  # the user's folder stays, and gets a second name
        else:
            shutil.copyfile(self._copies.get(source, source), place)
        return None
