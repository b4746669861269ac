"""Fixtures for the tests of advice."""

import gc

import pytest
import torch
from helpers import full_name
from torch import nn

import inductor_mem


@pytest.fixture
def one_thread():
    """Some kernels take a buffer for each thread, so the real savings would depend on the machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run(device, tmp_path, host_tracked):
    """Runs a job, and returns its report and the peak that the allocator counted."""

    def counted_peak(job, args, options):
        gc.collect()
        inductor_mem.reset_peak_memory_stats(device)
        before = inductor_mem.memory_stats(device).get("requested_bytes.all.current", 0)
        with torch.device(device):
            job(*args, **options)
        return inductor_mem.memory_stats(device)["requested_bytes.all.peak"] - before

    def run_job(job, *args, **options):
        torch.compiler.reset()
        gc.collect()
        with inductor_mem.record(tmp_path / "run.imem"):
            peak = counted_peak(job, args, options)
        report = inductor_mem.analyze(tmp_path / "run.imem", device=full_name(device)).devices[0]
        if report.compiling is not None:  # the allocator's count includes autotuning, so count a run without any
            with inductor_mem.config.patch(tag_allocations=True):
                peak = counted_peak(job, args, options)
        return report, peak

    if device == "cuda":  # cuBLAS keeps a workspace for each thread, which would count against the first job alone
        torch._C._cuda_clearCublasWorkspaces()  # those of earlier tests' streams could dwarf a job
        nn.Linear(8, 8, device=device)(torch.ones(8, 8, device=device)).sum().backward()
        torch.cuda.empty_cache()  # advice on reserved memory must not depend on what earlier tests left
    return run_job


@pytest.fixture
def follow(run):
    """Checks the saving of the advice with this code against a second run, and returns that advice."""

    def follow_advice(code, job, *args, **change):
        report, before = run(job, *args)
        (advice,) = (each for each in report.advice if each.code == code)
        changed, after = run(job, *args, **change)
        assert advice.saves_bytes == pytest.approx(before - after, rel=0.1)
        assert advice.saves_bytes + advice.peak_after_bytes == report.running.bytes
        assert code == "smaller_batch" or code not in {each.code for each in changed.advice}
        return advice

    return follow_advice
