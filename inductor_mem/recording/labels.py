"""Turns the integers of an event into words."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from inductor_mem.recording.schema import FRAME_SCOPE, Context, Definition, Module, Owner, Site, Tag
from inductor_mem.recording.tags import join_metadata

_NO_SITE = Site(0, "unknown")


class LabelIds(NamedTuple):
    site: int = 0
    context: int = 0
    tag: int = 0
    owner: int = 0


@dataclass(frozen=True)
class Label:
    """All that is known of a block. What is not known is None."""

    model: str | None
    module: str | None
    role: str
    op: str | None
    source: str | None
    buffer: str | None
    tensor: str | None
    shape: list[int | str] | None
    dtype: str | None
    compile_context: str | None
    user_metadata: str | None
    stack: tuple[str, ...] | None = None  # only from PyTorch's snapshots: the frames outside torch, outermost first

    def shape_text(self) -> str | None:
        return None if self.shape is None else f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def module_path(self) -> list[str]:
        """The full names from below the root down to the module: blocks, blocks.1, blocks.1.up."""
        parts = self.module.split(".") if self.module else []
        return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def is_compiling(context: Any) -> Any:
    """For one context id, or for an array of them."""
    return (context != 0) & (context % 2 == 0)


class Labels:
    def __init__(self, definitions: Iterable[Definition]) -> None:
        known = list(definitions)
        self._sites = {each.id: each for each in known if isinstance(each, Site)}
        self._contexts = {each.id: each for each in known if isinstance(each, Context)}
        self._modules = {each.id: each for each in known if isinstance(each, Module)}
        self._owners = {each.id: each for each in known if isinstance(each, Owner)}
        self._tags = {each.id: each.text for each in known if isinstance(each, Tag)}

    def is_in_module_call(self, site: int) -> bool | None:
        """Only for a site that is a mere stack, and so may stand for many module instances."""
        return None

    def metadata_of(self, site: int) -> tuple[str | None, bool]:
        """What the site adds to a tag, and whether it replaces it."""
        found = self._sites.get(site, _NO_SITE)
        return found.metadata, found.replaces_metadata

    def describe(self, ids: LabelIds, size: int) -> Label:
        compiling = is_compiling(ids.context)
        site = self._sites.get(ids.site, _NO_SITE)
        context = self._contexts.get(ids.context - compiling)
        owner = self._owners.get(ids.owner)

        role = "compile" if compiling else site.role
        scope = FRAME_SCOPE if compiling and site is _NO_SITE else site.scope
        module_id = context.modules.get(scope) if context and scope is not None else None
        shape, dtype = site.shape, site.dtype
        if owner is not None:
            role = owner.role
            module_id = module_id if owner.module is None else owner.module
            if owner.shape is not None and owner.size == size:
                shape, dtype = list(owner.shape), owner.dtype
        module = self._modules.get(module_id or 0)
        thread_metadata = "" if site.replaces_metadata else self._tags.get(ids.tag, "")
        return Label(
            model=module.model if module else None,
            module=module.name if module else None,
            role=role,
            op=site.op,
            source=site.source,
            buffer=site.buffer,
            tensor=owner.tensor if owner else site.tensor,
            shape=shape,
            dtype=dtype,
            compile_context=context.text(compiling) if context else None,
            user_metadata=join_metadata(thread_metadata, site.metadata or "") or None,
        )
