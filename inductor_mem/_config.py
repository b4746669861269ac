"""``inductor_mem.config``: the settings, their checks, and the INDUCTOR_MEM_* variables behind their defaults."""

import contextlib
import difflib
import importlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from inductor_mem._sizes import format_size, parse_size

_CHOICES: dict[str, tuple[Any, ...]] = {  # the first is the default
    "tag_allocations": (False, True),
    "cpu_allocator": ("auto", "always", "never"),
    "annotate_kernels": (True, False),
    "strict": (False, True),
}
_SIZE = "max_recording_size"
_DEFAULT_SIZE, _LEAST_SIZE = "512MiB", 32 << 20
_NAMES = (*_CHOICES, _SIZE)
_BOOLEAN_WORDS = {"1": True, "true": True, "0": False, "false": False}


def _unknown_setting(name: str) -> AttributeError:
    nearest = difflib.get_close_matches(name, _NAMES, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return AttributeError(f"inductor_mem.config has no setting {name!r}.{hint} The settings are {', '.join(_NAMES)}.")


def recording_size(value: object, what: str = "the size") -> int:
    try:
        size = parse_size(value)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
    if size < _LEAST_SIZE:
        raise ValueError(f"{what} must be at least {format_size(_LEAST_SIZE)}, not {value!r}")
    return min(size, 2**62)


def _check(name: str, value: Any) -> None:
    if name not in _NAMES:
        raise _unknown_setting(name)
    if name == _SIZE:
        recording_size(value, f"inductor_mem.config.{name}")
        return
    choices = _CHOICES[name]
    right_type = type(value) is type(choices[0])
    if not right_type or value not in choices:
        message = f"inductor_mem.config.{name} must be one of {', '.join(map(repr, choices))}, not {value!r}"
        raise ValueError(message) if right_type else TypeError(message)


def _default(name: str, environment: Mapping[str, str] = os.environ) -> Any:
    variable = f"INDUCTOR_MEM_{name.upper()}"
    text = environment.get(variable, "").strip()
    if name == _SIZE:
        return recording_size(text or _DEFAULT_SIZE, variable)
    choices = _CHOICES[name]
    if not text:
        return choices[0]
    words = _BOOLEAN_WORDS if isinstance(choices[0], bool) else {choice: choice for choice in choices}
    if text.lower() not in words:
        raise ValueError(f"{variable} must be one of {', '.join(words)}, not {text!r}")
    return words[text.lower()]


def check_environment(environment: Mapping[str, str]) -> Iterator[str]:
    """What is wrong with the INDUCTOR_MEM_* variables behind the settings."""
    for name in _NAMES:
        try:
            _default(name, environment)
        except ValueError as error:
            yield str(error)


class Config:
    """Process-wide settings. Each starts from the variable INDUCTOR_MEM_<NAME>, which is read at first use."""

    tag_allocations: bool
    """Label allocations. Takes effect at once, without a recompile. ``record()`` tags whatever this says."""

    cpu_allocator: Literal["auto", "always", "never"]
    """When our allocator serves host memory. "auto": while tagging, if there is no GPU or a graph ran without it."""

    annotate_kernels: bool
    """Annotate the kernels of compiled code as CUDA graphs capture them. Takes effect at the next capture."""

    max_recording_size: int | str
    """The disk that each process's recording may take, read when it starts. Past it, the oldest events go."""

    strict: bool
    """Raise InductorMemError, instead of warning and carrying on, when something cannot be observed."""

    def __getattr__(self, name: str) -> Any:
        if name not in _NAMES:
            raise _unknown_setting(name)
        return vars(self).setdefault(name, _default(name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._update({name: value})

    def __dir__(self) -> list[str]:
        return [*_NAMES, "patch"]

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in _NAMES)})"

    @contextlib.contextmanager
    def patch(self, settings: Mapping[str, Any] | str = {}, /, *value: Any, **more: Any) -> Iterator[None]:
        """For a block or a decorated function: ``patch(a=1)``, ``patch({"a": 1})`` or ``patch("a", 1)``."""
        if len(value) != isinstance(settings, str):
            raise TypeError("config.patch takes keywords, a dict, or one name and one value")
        changes = {**({settings: value[0]} if isinstance(settings, str) else settings), **more}
        before = {name: getattr(self, name) for name in changes}
        self._update(changes)
        try:
            yield
        finally:
            self._update(before)

    def _update(self, changes: Mapping[str, Any]) -> None:
        for name, value in changes.items():
            _check(name, value)
        before = dict(vars(self))
        vars(self).update(changes)
        # Until something has been switched on there is nothing to tell, and no reason to import torch.
        if self.tag_allocations or before.get("tag_allocations") or "cpu_allocator" in changes:
            try:
                importlib.import_module("inductor_mem.tracking.switch").apply_config()
            except BaseException:
                vars(self).clear()
                vars(self).update(before)
                raise


config = Config()
