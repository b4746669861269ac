"""Under --simulate-gpu, conftest.py puts this on PYTHONPATH, so that the jobs that tests start get a GPU too."""

import os
import sys

if "inductor_mem.simulator.machine" not in sys.modules and os.environ.get("INDUCTOR_MEM_SIMULATED_GPU"):
    from inductor_mem.simulator.machine import Machine

    chosen = {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "TORCHINDUCTOR_CACHE_DIR")}
    # A test may deny the job a compiler, which the simulated GPU needs until torch has been imported.
    if denied := os.environ.pop("INDUCTOR_MEM_CXX", None):
        chosen["INDUCTOR_MEM_CXX"] = denied
    machine = Machine(os.environ["INDUCTOR_MEM_SIMULATED_GPU"])
    if denied:
        import torch  # noqa: F401
    os.environ.update(chosen)
