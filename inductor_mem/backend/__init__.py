"""The torch.compile backend. torch finds ``backend`` through the package's entry point."""

from inductor_mem.backend.compiler import Backend

backend = Backend()
