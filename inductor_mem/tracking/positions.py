"""Sites and contexts for code that was not compiled."""

from inductor_mem.native.api import Native
from inductor_mem.recording.schema import FRAME_SCOPE
from inductor_mem.tracking import definitions

_sites: dict[tuple[str | None, ...], definitions.Sites] = {}


def site(native: Native, role: str, op: str, source: str | None = None, tensor: str | None = None) -> int:
    key = (role, op, source, tensor)
    if key not in _sites:
        row = {"role": role, "op": op, "source": source, "tensor": tensor, "scope": FRAME_SCOPE}
        _sites[key] = definitions.define_sites(native, [row])
    return _sites[key].first


def context(native: Native, module: int | None) -> int:
    return definitions.define_context(native, None, None, {} if module is None else {FRAME_SCOPE: module})
