"""`fit` on unedited scripts. Each plan is proved again by a whole run, or by the allocator's own limit."""

import textwrap

import pytest
from helpers import PROJECT, cli, python, write_script

import inductor_mem
from inductor_mem.fitting.plan import Plan, read_plan
from inductor_mem.fitting.wording import describe_plan

MIB = 2**20
JOB = """
    import sys, pathlib, torch
    from torch import nn
    device = "cuda" if "cuda" in sys.argv else "cpu"
    width = 512 if device == "cuda" else 64

    class Block(nn.Module):
        def __init__(self, is_counting):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(width), 0 if is_counting else None
            up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
            self.mlp = nn.Sequential(up, nn.GELU(), nn.Dropout(0.1), down)

        def forward(self, x):
            if self.calls is not None:
                self.calls += 1
            return x + self.mlp(self.norm(x))

    class Net(nn.Sequential):
        pass

    torch.manual_seed(0)
    model = Net(*(Block(number == 5) for number in range(6))).to(device)
    # PLAIN
    optimizer = None if "by_hand" in sys.argv else torch.optim.AdamW(model.parameters())
    for step in range(20):
        x = torch.randn(16384 if device == "cuda" else 1024, width, device=device, requires_grad=True)
        loss = model(x).square().mean()
        loss.backward()
        optimizer and optimizer.step()
        model.zero_grad()
        pathlib.Path("results.txt").write_text("new")
        pathlib.Path(f"step-{step}.txt").touch()
    if device == "cpu":
        print(loss.item().hex(), sum(each.double().sum() for each in model.buffers()).item().hex())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("INDUCTOR_MEM_CPU_ALLOCATOR", "always")
    monkeypatch.chdir(tmp_path)
    write_script(tmp_path, JOB)
    return tmp_path


@pytest.fixture(
    params=[
        pytest.param(["--exact", "--gpu", "h100"], id="simulated", marks=pytest.mark.cuda_build),
        pytest.param(
            ["--exact"], id="real", marks=[pytest.mark.gpu, pytest.mark.real_gpu("trials on the card itself")]
        ),
    ]
)
def card(request):
    """The options that choose where the trials run. With --exact, nothing is compiled."""
    return request.param


def peak_of(path="run.imem", device="cpu"):
    return inductor_mem.analyze(path, device=device).devices[0].peak_bytes


@pytest.mark.slow
def test_a_plan_fits_trains_the_same_and_has_its_twin_in_plain_pytorch(folder):
    (folder / "results.txt").write_text("old")
    outcome = cli("fit", "--budget", "16MiB", "job.py")
    assert sorted(each.name for each in folder.iterdir()) == ["job.py", "plan.toml", "results.txt"]
    assert (folder / "results.txt").read_text() == "old"
    assert 3 <= outcome.stderr.count("of at most 5") <= 5
    assert (
        "Left out: Net.5. Such a module cannot safely run twice, since it changes the attribute calls" in outcome.stdout
    )

    assert "In the first 6 steps, samples of the gradients match those of the job with no plan." in outcome.stdout

    assert cli("run", "--plan", "plan.toml", "job.py").stdout == (expected := python("job.py").stdout)
    assert 12 * MIB < peak_of() == read_plan("plan.toml").expected.peak_bytes <= 16 * MIB

    lines = textwrap.dedent("\n".join(each for each in outcome.stdout.splitlines() if each.startswith("    ")))
    write_script(folder, textwrap.dedent(JOB).replace("# PLAIN", lines))
    assert cli("run", "-o", "plain.imem", "job.py").stdout == expected
    assert peak_of("plain.imem") == pytest.approx(peak_of(), rel=0.01)


TWO_KINDS = """
    import sys, numpy, torch
    from torch import nn
    offset = numpy.random.default_rng(0 if "seeded" in sys.argv else None).random()
    device, rows = ("cuda", 65536) if "cuda" in sys.argv else ("cpu", 1024)
    WARMTH = [1.0]

    @torch.library.custom_op("job::warmth", mutates_args=())
    def warmth(x: torch.Tensor) -> torch.Tensor:
        return x * WARMTH[0]
    warmth.register_fake(torch.empty_like)

    class Block(nn.Module):
        def __init__(self, is_warmed):
            super().__init__()
            self.up, self.down, self.is_warmed = nn.Linear(16, 256), nn.Linear(256, 16), is_warmed
            self.costly = nn.Linear(256, 256)

        def forward(self, x):
            if "hooked" in sys.argv:
                x.register_hook(lambda gradient: gradient / 2)
            hidden = self.up(x)
            hidden = hidden + warmth(hidden.detach()) if self.is_warmed else self.costly(hidden)
            # Compiled by aot_eager for a GPU, dropout draws other numbers when it is recomputed.
            hidden = hidden.cos() if "compiled" in sys.argv and device == "cuda" else nn.functional.dropout(hidden)
            return x + self.down(hidden.sin())

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(16, 16)
            self.warmed, self.plain = (nn.Sequential(*(Block(each) for _ in range(4))) for each in (True, False))

        def forward(self, x):
            return self.plain(self.warmed(self.stem(x))).square().mean()

    if "seeded" in sys.argv:
        torch.manual_seed(0)
    model = Net().to(device)
    call = torch.compile(model, backend="aot_eager") if "compiled" in sys.argv else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(6):
        WARMTH[0] = 3.0 if step >= 3 and "late" in sys.argv else 1.0
        loss = call(torch.randn(rows, 16, device=device) + offset)
        WARMTH[0] = 1.0
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if "seeded" in sys.argv:
        print(loss.item().hex())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu("values")])]
)
@pytest.mark.parametrize(("how", "hazard"), [("eager", "computes other values"), ("compiled", "changes the gradients")])
def test_a_module_that_changes_an_unseeded_job_from_its_fourth_step_is_left_out(folder, device, how, hazard):
    write_script(folder, TWO_KINDS)
    budget = "1400MiB" if device == "cuda" else "21MiB" if how == "compiled" else "26MiB"
    outcome = cli("fit", "--budget", budget, *["--exact"] * (how == "eager"), "job.py", "late", how, device)
    assert "it changes training, since Net.warmed." in outcome.stderr
    assert outcome.stderr.count("of at most 5") <= 5
    assert f"Such a module cannot safely run twice, since it {hazard}" in outcome.stdout
    assert "In the first 6 steps, samples of the gradients match" in outcome.stdout
    assert "warmed" not in (folder / "plan.toml").read_text()
    job = ("job.py", "late", "seeded", how, device)
    assert cli("run", "--plan", "plan.toml", *job).stdout == python(*job).stdout


@pytest.mark.slow
def test_a_plan_that_mends_a_hook_leaves_nothing_out_and_prints_no_plain_lines(folder):
    write_script(folder, TWO_KINDS)
    printed = cli("fit", "--budget", "26MiB", "job.py", "hooked").stdout
    assert "Left out" not in printed
    assert "samples of the gradients match" in printed
    assert "use inductor_mem.apply_plan()" in printed
    assert "import" not in printed


def test_a_running_job_stops_with_the_line_to_take_out(folder):
    write_script(folder, TWO_KINDS.replace("step >= 3", "True"))
    (folder / "plan.toml").write_text(Plan({"Net": {"recompute": ["plain.*", "warmed.1"]}}).as_toml())
    printed = cli("run", "--plan", "plan.toml", "job.py", "late", status=1).stderr
    assert "Net.warmed.1 cannot safely run twice" in printed
    assert 'Take the line "warmed.1" out of recompute, under [models.Net] in plan.toml.' in printed


@pytest.mark.cuda_build
@pytest.mark.parametrize("context", ["nullcontext()", "sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)"])
def test_attention_is_recomputed_by_the_kernel_of_its_forward_and_the_check_reads_no_value(folder, context):
    script = f"""
        from contextlib import nullcontext
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel
        model = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(128, 2, batch_first=True)).cuda().bfloat16()
        with {context}:
            loss = model(torch.empty(2, 256, 128, device="cuda", dtype=torch.bfloat16)).sum()
        loss.backward()
    """
    (folder / "plan.toml").write_text(Plan({"Sequential": {"recompute": ["0"]}}).as_toml())
    cli("predict", "--gpu", "h100", "--plan", "plan.toml", write_script(folder, script))
    cli("check", "--max-peak", "1GiB", "predicted.imem")  # which refuses a job that has read a made-up value


@pytest.mark.slow
def test_a_probe_that_the_job_cuts_short_says_so(folder):
    script = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        model(torch.ones(20000, 2)).sum().backward()  # large enough for the probe to drop what it saves
        assert model[1].weight.grad.any()
    """
    outcome = cli("fit", "--budget", "1GiB", write_script(folder, script))
    assert "only that much of it was watched" in outcome.stdout + outcome.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "is_stopped"), [("6", True), ("21", False)])
def test_a_job_that_fits_gets_an_empty_plan_and_is_told_if_it_was_stopped(folder, steps, is_stopped):
    printed = cli("fit", "--budget", "1GiB", "--steps", steps, "job.py").stdout
    assert "already fits" in printed
    assert (f"Only the first {steps} steps ran" in printed) == is_stopped
    assert read_plan("plan.toml").is_empty


@pytest.mark.slow
def test_a_budget_out_of_reach_gives_the_least_peak_its_holders_and_advice(folder):
    printed = cli("fit", "--budget", "4MiB", "job.py", "by_hand", status=1).stdout
    assert "No plan was found for 4.0 MiB. The lowest peak in any trial was " in printed
    assert "It is held by:" in printed
    assert "Halve the micro-batch" in printed
    assert not (folder / "plan.toml").exists()


@pytest.mark.slow
def test_a_job_that_defies_the_estimate_gets_the_safest_plan_rather_than_none(folder):
    trap = """
    def run_out_unless_most_or_nothing_is_recomputed(*_):
        planned = sum(any("forward" in vars(each) for each in block.modules()) for block in model)
        if 0 < planned < 5:
            torch.empty(2**50)
    model.register_forward_hook(run_out_unless_most_or_nothing_is_recomputed)
    """
    write_script(folder, JOB.replace("# PLAIN", trap))
    outcome = cli("fit", "--budget", "22MiB", "job.py")
    assert outcome.stderr.count("it ran out of memory") == 2
    assert read_plan("plan.toml").expected.peak_bytes <= 22 * MIB


@pytest.mark.slow
def test_a_speed_up_is_not_believed(folder):
    neighbour = """
    import time
    is_planned = lambda: any("forward" in vars(each) for each in model.modules())
    model.register_forward_hook(lambda *_: time.sleep(0 if is_planned() else 0.3))
    """
    write_script(folder, JOB.replace("# PLAIN", neighbour))
    assert "its time, by estimate" in cli("fit", "--budget", "22MiB", "--steps", "4", "job.py").stdout
    assert read_plan("plan.toml").expected.slowdown > 1


@pytest.mark.slow
def test_a_job_that_runs_out_of_memory_without_a_plan(folder):
    limit = "from inductor_mem.tracking import host_memory; import inductor_mem\n"
    limit += "inductor_mem.set_memory_fraction(64 * 2**20 / host_memory.total_bytes(), 'cpu')"
    write_script(folder, textwrap.dedent(JOB).replace("# PLAIN", limit).replace("1024", "4000"))
    assert "OutOfMemoryError" in python("job.py", status=1).stderr
    printed = cli("fit", "--budget", "50MiB", "--steps", "3", "job.py").stdout
    assert "It does not run without one" in printed
    assert "Gradients were not compared with those of the job with no plan, since the job does not finish" in printed
    cli("run", "--plan", "plan.toml", "job.py")
    assert peak_of() <= 50 * MIB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("import torch; torch.nn.Linear(2, 2)(torch.ones(2))", "ran no backward pass"),
        ("import torch; raise KeyError('lr')", "KeyError: 'lr'\ninductor-mem: the job ended with status 1 in trial 1"),
        ("import torch; torch.ones(2, requires_grad=True).sin().backward()", "ended with status 1 in trial 1"),
    ],
)
def test_a_script_that_does_not_train_is_refused(folder, script, message):
    assert message in cli("fit", "--budget", "1GiB", write_script(folder, script), status=2).stderr


@pytest.mark.slow
def test_a_later_trial_that_fails_before_it_allocates_shows_its_error(folder):
    script = """
        import os, torch
        if os.path.exists(os.environ["TORCHINDUCTOR_CACHE_DIR"] + "/seen"):
            raise OSError("the data server is busy")
        open(os.environ["TORCHINDUCTOR_CACHE_DIR"] + "/seen", "w").close()
        torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
    """
    (cache := folder / "cache").mkdir()  # which, unlike the job's other files, one trial leaves to the next
    outcome = cli("fit", "--budget", "1GiB", write_script(folder, script), status=2, TORCHINDUCTOR_CACHE_DIR=cache)
    assert "server is busy\ninductor-mem: the job ended with status 1 in trial 2" in outcome.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--budget 20 job.py", "give a unit"),
        ("--budget 1g absent.py", "no such script"),
        ("--budget 1g -o job.py job.py", "only an earlier plan is overwritten"),
        ("--budget 1g -o absent/plan.toml job.py", "cannot write"),
        ("--budget 1g --gpu h1000 job.py", "no GPU named"),
        ("--budget 1g --ranks 2 job.py", "give --gpu too"),
        ("--budget 1g torchrun job.py", "starts no ranks"),
    ],
)
def test_bad_input_is_refused_before_any_trial(folder, words, message):
    (line,) = cli("fit", *words.split(), status=2).stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({"Net": {"recompute": ["0.mpl"]}}, "names '0.mpl', which Net does not have; the nearest is '0.mlp'"),
        ({"Nett": {"recompute": ["0"]}}, "no model of the class 'Nett'; the nearest is 'Net'"),
    ],
)
def test_a_plan_for_another_model_stops_the_job_before_its_first_step(folder, models, message):
    (folder / "plan.toml").write_text(Plan(models).as_toml())
    assert message in cli("run", "--plan", "plan.toml", "job.py", status=2).stderr
    assert not (folder / "results.txt").exists()


@pytest.mark.cuda_build
def test_on_a_simulated_card_the_plan_runs_under_a_limit_of_the_budgets_size(folder):
    # No estimate foresees this memory. The search must learn its size, which running out of memory would not tell.
    surprise = """
    def hold_more_under_any_plan(*_):
        torch.cuda.empty_cache()  # which is no thrashing
        if any("forward" in vars(each) for each in model.modules()) and not hasattr(torch, "held"):
            torch.held = torch.empty(150 * 2**20, dtype=torch.uint8, device=device)
    model.register_forward_pre_hook(hold_more_under_any_plan)
    """
    limit = "torch.cuda.set_per_process_memory_fraction(1800 * 2**20 / torch.cuda.mem_get_info()[1])"
    write_script(folder, JOB.replace("# PLAIN", surprise))
    write_script(folder, JOB.replace("# PLAIN", surprise + limit), "limited.py")
    assert "does not fit" in cli("predict", "limited.py", "cuda", status=1).stderr
    outcome = cli("fit", "--budget", "1800MiB", "--exact", "--gpu", "h100", "--steps", "3", "job.py", "cuda")
    assert "ran out of memory" not in outcome.stderr
    assert "A larger budget" not in outcome.stdout
    assert f": {describe_plan(read_plan('plan.toml'))}, with the budget enforced" in outcome.stderr
    assert read_plan("plan.toml").settings == {"expandable_segments": True, "separate_optimizer_state": True}
    cli("predict", "--plan", "plan.toml", "limited.py", "cuda")
    # Recomputing every MLP would fit too, with a peak of 1.2 GiB, but it costs more time.
    assert 1400 * MIB < peak_of("predicted.imem", "cuda") == read_plan("plan.toml").expected.peak_bytes


@pytest.mark.parametrize("optimizer", ["adam", "by_hand"])
@pytest.mark.exhaustive("simulated-by_hand")
def test_a_job_that_its_own_limit_ends_gets_the_settings_against_waste(folder, card, optimizer):
    # Without expandable segments, the last request cannot use the first one's segment while a part of that is kept.
    waste = """
    torch.cuda.set_per_process_memory_fraction(1800 * 2**20 / torch.cuda.mem_get_info()[1])
    def leave_a_gap(*_):
        if step == 1:
            torch.cuda.empty_cache()
            torch.empty(1000 * 2**20, dtype=torch.uint8, device=device)
            kept = torch.empty(100 * 2**20, dtype=torch.uint8, device=device)
            torch.empty(1100 * 2**20, dtype=torch.uint8, device=device)
    model.register_forward_pre_hook(leave_a_gap)
    """
    write_script(folder, JOB.replace("# PLAIN", waste))
    outcome = cli("fit", "--budget", "1800MiB", *card, "--steps", "3", "job.py", "cuda", optimizer)
    assert "It does not run without one" in outcome.stdout
    assert "set it in the script" not in outcome.stdout
    assert ("separate_optimizer_state" in read_plan("plan.toml").keys) == (optimizer == "adam")
    cli("predict" if "--gpu" in card else "run", "--plan", "plan.toml", "job.py", "cuda", optimizer)


@pytest.mark.cuda_build
def test_where_every_plan_makes_the_allocator_thrash_a_cheap_one_comes_with_a_warning(folder):
    trap = """
    def cache_memory_that_only_another_stream_can_use(*_, stream=torch.cuda.Stream()):
        torch.cuda.empty_cache()  # which must not hide the thrashing
        with torch.cuda.stream(stream):
            torch.empty(700 * 2**20 * (step < 3), dtype=torch.uint8, device=device)  # and the last step is calm
    model.register_forward_pre_hook(cache_memory_that_only_another_stream_can_use)
    """
    write_script(folder, JOB.replace("# PLAIN", trap))
    outcome = cli("fit", "--budget", "1400MiB", "--exact", "--gpu", "h100", "--steps", "4", "job.py", "cuda")
    assert "A larger budget may be much faster" in outcome.stdout
    assert read_plan("plan.toml").expected.peak_bytes > 1100 * MIB


FAILS_UNDER_A_LIMIT = """
    if torch.cuda.get_per_process_memory_fraction() < 1:
        try:
            torch.empty(2**32, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            pass
"""


def test_a_request_that_fails_under_the_limit_is_warned_of_though_the_job_goes_on(folder, card):
    write_script(folder, JOB.replace("# PLAIN", FAILS_UNDER_A_LIMIT))
    outcome = cli("fit", "--budget", "1800MiB", *card, "--steps", "3", "job.py", "cuda")
    assert "a request fails and the job goes on" in outcome.stdout
    assert f": {describe_plan(read_plan('plan.toml'))}, with the budget enforced" in outcome.stderr


@pytest.mark.exhaustive("simulated")
def test_the_warning_of_a_failed_request_comes_with_an_empty_plan_too(folder, card):
    # With no limit this stays reserved, so the job is tried again under one.
    cache = """
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(2**31, dtype=torch.uint8, device=device)
    """
    write_script(folder, JOB.replace("# PLAIN", FAILS_UNDER_A_LIMIT + cache))
    outcome = cli("fit", "--budget", "3000MiB", *card, "--steps", "3", "job.py", "cuda")
    assert read_plan("plan.toml").is_empty
    assert "a request fails and the job goes on" in outcome.stdout


@pytest.mark.gpu
@pytest.mark.real_gpu("cuDNN's search for algorithms")
def test_the_search_of_cudnn_benchmark_does_not_put_a_budget_out_of_reach(folder):
    script = """
    import sys, torch
    from torch import nn
    torch.backends.cudnn.benchmark = True
    if "limited" in sys.argv:
        torch.cuda.set_per_process_memory_fraction(2000 * 2**20 / torch.cuda.mem_get_info()[1])

    class Net(nn.Sequential):
        pass

    def layer():
        return nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.GELU())

    model = Net(*(layer() for _ in range(6))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(6):
        model(torch.randn(128, 64, 64, 64, device="cuda")).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    print(torch.cuda.max_memory_allocated())
    """
    write_script(folder, script)
    outcome = cli("fit", "--budget", "2000MiB", "--exact", "job.py")
    assert "With it on and under a limit of this size, the job runs, and a step takes" in outcome.stdout
    assert read_plan("plan.toml").models
    cli("run", "--plan", "plan.toml", "job.py", "limited")
    assert int(cli("run", "--plan", "plan.toml", "job.py").stdout) > 2000 * MIB  # the search takes more if it can


@pytest.mark.slow
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
@pytest.mark.exhaustive("ddp")
def test_every_rank_applies_the_plan_and_the_loss_is_the_same(folder, how):
    (folder / "plan.toml").write_text(Plan({"Net": {"recompute": ["layers.*"]}}).as_toml())
    launcher = ("torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    # With fewer rows the saving would be no larger than a buffer that gloo's thread happens to free late.
    job = (*launcher, "--nproc-per-node=2", PROJECT / "tests" / "jobs" / "parallel.py", how, "--rows=2048")
    stock, planned = (
        cli("run", "--eager", "-o", "a", *job),
        cli("run", "--eager", "--plan", "plan.toml", "-o", "b", *job),
    )
    assert planned.stdout == stock.stdout != ""
    for rank in range(2):
        before, after = (inductor_mem.analyze(each, rank=rank, step=-1).devices[0].peak_bytes for each in "ab")
        assert after < before
