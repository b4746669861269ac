"""Leaks in real jobs, each with its clean twin. Sizes are held against the tensors themselves, or the allocator."""

import collections
import concurrent.futures
import copy
import cProfile
import itertools
import mmap
import random
import threading
import time

import numpy as np
import pytest
import torch
from helpers import PROBLEMS, PROJECT, cli, compile_ours, line_with, python, write_script
from torch import nn

import inductor_mem
from inductor_mem.analysis.leaks.search import find_leaks
from inductor_mem.analysis.steps.numbering import find_steps
from inductor_mem.analysis.timeline.spans import Timeline
from inductor_mem.recording.reader import read_recording
from inductor_mem.recording.schema import Action
from inductor_mem.tracking.tracker import tracker

KIB, MIB = 2**10, 2**20

leaking_and_clean = pytest.mark.parametrize("is_leaking", [True, False], ids=["leaking", "clean"])


def host_of(source, **options):
    (device,) = inductor_mem.analyze(source, device="cpu", **options).devices
    return device


def sizes_of(source):
    return [(each.bytes_per_step, each.held_bytes) for each in host_of(source).leaks]


def check(command, source, *flags, passes):
    return command("check", source, "--device", "cpu", "--max-leak", "0", *flags, status=0 if passes else 1)


def train(model, steps, after_step=lambda number: None):
    optimizer = torch.optim.SGD(model.parameters())
    for number in range(steps):
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(number)


class CachingLayer(nn.Linear):
    def forward(self, x, past):
        keys, values = super().forward(x), x.cos()
        if past is not None:
            keys = torch.cat([past[0], keys])
            values = torch.cat([past[1], values])
        return (keys[-1:] @ keys.T) @ values, (keys, values)


class Decoder(nn.ModuleList):
    def __init__(self):
        super().__init__(CachingLayer(8, 8) for _ in range(3))

    def forward(self, x, cache):
        for number, layer in enumerate(self):
            x, cache[number] = layer(x, cache.get(number))
        return x

    @torch.no_grad()
    def generate(self, prompt_length, tokens):
        x, cache = torch.zeros(prompt_length, 8), {}
        for _ in range(tokens):
            x = self(x, cache)
        return cache


def bytes_in(caches):
    return sum(tensor.nbytes for cache in caches for pair in cache.values() for tensor in pair)


@leaking_and_clean
@pytest.mark.parametrize("is_tagged", [True, False], ids=["tagged", "untagged"])
@pytest.mark.parametrize("seed", range(4))
def test_kept_caches_of_24_requests_are_one_leak(recording, command, seed, is_tagged, is_leaking):
    model, choose, kept, calls = Decoder(), random.Random(seed), [], 0
    with inductor_mem.record(recording):
        for number in range(24):
            calls += (tokens := choose.randint(3, 9))
            with inductor_mem.tag(f"request {number}") if is_tagged else torch.no_grad():
                kept += [model.generate(choose.randint(16, 256), tokens)] * is_leaking
    device = host_of(recording)
    assert device.steps == (24 if is_tagged else calls)
    check(command, recording, passes=not is_leaking)
    assert len(device.leaks) == is_leaking
    for leak in device.leaks:
        assert leak.bytes_per_step == pytest.approx(bytes_in(kept) / device.steps, rel=0.01 if is_tagged else 0.1)
        assert leak.held_bytes == pytest.approx(bytes_in(kept), rel=0 if is_tagged else 0.1)
        assert sum(each.held_bytes for each in leak.parts) == leak.held_bytes
        assert {each.label.module for each in leak.parts} == {"0", "1", "2"}


def test_the_cache_of_one_generation_is_no_leak_unless_it_stays(recording, command):
    model = Decoder()
    with inductor_mem.record(recording):
        model.generate(16, 40)
    check(command, recording, passes=True)
    with inductor_mem.record(recording):
        cache = model.generate(16, 40)
    row_bytes = sum(tensor[0].nbytes for pair in cache.values() for tensor in pair)
    assert [size for size, _ in sizes_of(recording)] == [row_bytes]


@leaking_and_clean
@pytest.mark.parametrize("compiled", ["layers", "whole"])
def test_a_hook_that_keeps_activations_in_the_evaluation(recording, command, compiled, is_leaking):
    model, stored = nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 8)), []

    def store(layer, args, output):
        if is_leaking or torch.is_grad_enabled():
            stored.append(args[0].detach())

    model[2].register_forward_hook(store)
    for layer in model[:2] if compiled == "layers" else ():
        layer.compile(backend="inductor_mem")
    call = compile_ours(model) if compiled == "whole" else model
    optimizer = torch.optim.SGD(model.parameters())
    with inductor_mem.record(recording):
        for _ in range(6):
            call(torch.randn(512, 256)).mean().backward()
            stored.pop()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for _ in range(12):
                call(torch.randn(512, 256))
    assert sizes_of(recording) == [(4 * MIB, 48 * MIB)] * is_leaking
    assert (host_of(recording).steps, host_of(recording).steps_searched) == (6, 18)
    check(command, recording, passes=not is_leaking)


@leaking_and_clean
@pytest.mark.parametrize("when", [[-1], [29], [9, 19, 29], [14]], ids=["before", "after", "each_epoch", "halfway"])
@pytest.mark.parametrize("is_dropped", [False, True], ids=["kept", "dropped"])
def test_an_evaluation_is_searched_wherever_it_runs(recording, command, when, is_dropped, is_leaking):
    model, kept = nn.Linear(8, 64), []

    @torch.no_grad()
    def evaluate(number):
        for _ in range(10 * (number in when)):
            kept.extend([model(torch.ones(4, 8))] * is_leaking)
        if is_dropped:
            kept.clear()

    with inductor_mem.record(recording):
        evaluate(-1)
        train(model, 30, evaluate)
    leaks = [(each.bytes_per_step, each.loop.source, each.is_cleared) for each in host_of(recording).leaks]
    assert leaks == [(KIB, line_with("kept.extend", evaluate.__wrapped__), is_dropped)] * is_leaking
    assert command("report", recording, status=0).count("a call of Linear") == 1
    check(command, recording, passes=not is_leaking)


@leaking_and_clean
@pytest.mark.parametrize("is_concatenated", [False, True])
def test_a_leak_that_is_cleared_at_the_end_of_each_epoch(recording, command, is_concatenated, is_leaking):
    kept = []

    def keep(number):
        if number % 10 == 0 or not is_leaking:
            kept.clear()
        kept.append(torch.cat([kept.pop() if kept and is_concatenated else torch.ones(0), torch.ones(256)]))

    with inductor_mem.record(recording):
        train(nn.Linear(8, 8), 43, keep)
    assert sizes_of(recording) == [(KIB, 10 * KIB)] * is_leaking
    assert ("before it is cleared" in check(command, recording, passes=not is_leaking)) == is_leaking


def reinforce(rounds, rollout_of, history=None):
    """Each round collects a rollout, and then takes four optimizer steps on it."""
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    for number in range(rounds):
        rollout, (calls, rows) = [], rollout_of(number)
        with torch.no_grad():
            for _ in range(calls):
                rollout.append(model(torch.ones(rows, 8)))
        batch = torch.cat(rollout)
        for part in batch.chunk(4):
            model(part).sum().backward()
            optimizer.step()
        if history is not None:
            history.append(batch)


@leaking_and_clean
@pytest.mark.parametrize("rounds", [5, 12])
def test_a_rollout_that_is_refilled_is_no_leak_but_a_history_of_them_is(recording, command, rounds, is_leaking):
    history = [] if is_leaking else None
    with inductor_mem.record(recording):
        reinforce(rounds, lambda number: (16, 8), history)
    assert [size for size, _ in sizes_of(recording)] == [each.nbytes // 4 for each in (history or [])[:1]]
    check(command, recording, passes=not is_leaking)


@pytest.mark.parametrize(
    ("rounds", "rollout_of"),
    [(12, lambda n: (16 + n // 6, 8)), (12, lambda n: (16, 8 + n // 3)), (4, lambda n: (16, 8))],
    ids=["more calls", "larger batches", "too few rounds"],
)
def test_a_rollout_that_is_not_seen_to_keep_its_size_is_no_pass(recording, command, rounds, rollout_of):
    with inductor_mem.record(recording):
        reinforce(rounds, rollout_of)
    assert "before it is cleared" in check(command, recording, passes=False)


@pytest.mark.parametrize("capacity", [16, 20, 24, 1000])
def test_a_replay_buffer_leaks_only_if_it_never_fills(recording, command, capacity):
    model, buffer, choose = nn.Linear(8, 8), {}, random.Random(0)
    optimizer = torch.optim.SGD(model.parameters())
    with inductor_mem.record(recording):
        for number in range(40):
            buffer[number % capacity] = torch.ones(32, 8)
            model(choose.choice(list(buffer.values()))).sum().backward()
            optimizer.step()
    assert sizes_of(recording) == [(KIB, 40 * KIB)] * (capacity > 40)
    check(command, recording, passes=capacity < 40)


def test_the_inputs_that_a_leaking_line_also_makes_are_no_part_of_the_leak(recording):
    model, kept = nn.Linear(8, 64), []
    with inductor_mem.record(recording), torch.no_grad():
        for _ in range(12):
            kept.append(model(torch.ones(4, 8)).clone())
    assert sizes_of(recording) == [(KIB, 12 * KIB)]


def test_the_rates_of_two_loops_are_not_added_and_those_of_one_are(recording, command):
    model, kept = nn.Linear(8, 64), []

    def keep(number):
        kept.append(torch.ones(512))
        kept.append(torch.ones(256))

    with inductor_mem.record(recording):
        train(model, 8, keep)
        with torch.no_grad():
            kept += [model(torch.ones(4, 8)) for _ in range(8)]
    assert [size for size, _ in sizes_of(recording)] == [2 * KIB, KIB, KIB]
    for limit, status in ((3 * KIB, 0), (3 * KIB - 1, 1)):
        assert "grows by 3.0 KiB a step" in command("check", recording, "--max-leak", limit, status=status)


def test_the_search_makes_no_more_calls_for_each_module_when_there_are_more(recording):
    def calls_with(modules):
        model, kept = nn.Sequential(*(nn.Linear(8, 8) for _ in range(modules))), []
        for layer in model:
            layer.register_forward_hook(lambda layer, args, output: kept.append(output.detach()))
        with inductor_mem.record(recording):
            train(model, 5)
            kept.clear()
        contents = read_recording(recording / "rank-0")
        timeline = Timeline.of(contents, contents.devices[-1])
        with cProfile.Profile() as profile:
            (leak,), _ = find_leaks(timeline, find_steps(timeline).loops)
        assert len(leak.parts) == modules
        return sum(each.callcount for each in profile.getstats()) / modules

    assert calls_with(20) > calls_with(200)


@leaking_and_clean
def test_a_kept_graph_is_one_cause(recording, is_leaking):
    class Model(nn.ModuleList):
        def forward(self, x):
            x = self[0](x).tanh()
            x = self[1](x).sigmoid()
            return x

    def in_use():
        return inductor_mem.memory_stats("cpu")["requested_bytes.all.current"]

    model, total, used = Model([nn.Linear(8, 64), nn.Linear(64, 32)]), torch.zeros(()), []
    with inductor_mem.record(recording), torch.set_grad_enabled(is_leaking):
        for _ in range(12):
            batch = torch.ones(4, 8)
            total += model(batch).sum()
            used.append(in_use())
    assert [size for size, _ in sizes_of(recording)] == [used[-1] - used[-2]] * is_leaking


def test_two_lists_are_two_causes(recording):
    first, second = [], []

    def keep(number):
        first.append(torch.ones(512))
        second.append(torch.ones(256))

    with inductor_mem.record(recording):
        train(nn.Linear(8, 8), 8, keep)
    assert [size for size, _ in sizes_of(recording)] == [2 * KIB, KIB]


@pytest.mark.parametrize("suffix", [".imem", ".pickle.gz"])
def test_a_workspace_is_no_part_of_what_has_leaked(suffix):
    """Seven results of 64 KiB are there when the eighth step starts. cuBLAS's 33 MiB have no label either."""
    (leak,) = inductor_mem.analyze(PROBLEMS / f"serving{suffix}").devices[0].leaks
    assert (leak.bytes_per_step, leak.held_bytes) == (64 * KIB, 448 * KIB)


@leaking_and_clean
@pytest.mark.parametrize("steps", [10, 40])
def test_a_moving_average_that_keeps_its_graph_leaks_only_what_the_graph_saves(recording, command, steps, is_leaking):
    model, requested = nn.Linear(8, 4096, bias=False), []
    averages = [model.weight.detach().clone()]

    def update(_):
        with torch.set_grad_enabled(is_leaking):
            averages[0] = 0.99 * averages[0] + 0.01 * model.weight
        requested.append(inductor_mem.memory_stats("cpu")["requested_bytes.all.current"])

    with inductor_mem.record(recording):
        train(model, steps, update)
    growth = requested[-1] - requested[-2]  # some releases of torch save no tensor for a Python number
    assert sizes_of(recording) == [(growth, pytest.approx(growth * (steps - 1), abs=growth))] * bool(growth)
    assert all(each.label.shape != [4096, 8] for each in host_of(recording).leaks)
    command("check", recording, "--device", "cpu", "--max-leak", "1KiB", status=0)


@leaking_and_clean
@pytest.mark.parametrize("loop", ["step", "calls"])
@pytest.mark.parametrize("constant", ["replaced", "of_random_sizes", "queued", "every_fifth", "made_once"])
def test_a_constant_amount_on_the_line_of_a_leak_is_no_growth(recording, constant, loop, is_leaking):
    model, choose, kept = nn.Linear(8, 8), random.Random(0), []
    latest = collections.deque(maxlen=4 if constant == "queued" else 1)
    period = {"every_fifth": 5, "made_once": 100}.get(constant, 1)
    with inductor_mem.record(recording):
        for number in range(30):
            model(torch.ones(8))
            size = choose.randint(MIB // 2, MIB) if constant == "of_random_sizes" else MIB
            for holder, length in [(latest, size)] * (number % period == 0) + [(kept, KIB)] * is_leaking:
                holder.append(torch.empty(length, dtype=torch.uint8))
            if loop == "step":
                inductor_mem.step()
    assert sizes_of(recording) == [(KIB, pytest.approx(30 * KIB, abs=KIB))] * is_leaking


@pytest.mark.parametrize("dropped", [1, 2, 3])
def test_a_queue_that_drops_less_than_it_gains_holds_all_that_is_in_it(recording, dropped):
    queue = []
    with inductor_mem.record(recording):
        for _ in range(30):
            queue += [torch.empty(KIB, dtype=torch.uint8) for _ in range(4)]
            del queue[:dropped]
            inductor_mem.step()
    assert sizes_of(recording) == [((4 - dropped) * KIB, len(queue) * KIB)]


@pytest.mark.parametrize(("chosen", "words"), [("0", "1 step,"), ("5", "1 step,"), ("2..7", "6 steps,")])
def test_a_report_counts_only_the_chosen_steps(recording, command, chosen, words):
    with inductor_mem.record(recording):
        train(nn.Linear(8, 8), 10)
    assert f"\n{words} " in command("report", recording, "--step", chosen, status=0)


def test_a_leak_in_every_tenth_step(recording):
    kept = []
    with inductor_mem.record(recording):
        train(nn.Linear(8, 8), 55, lambda number: number % 10 or kept.append(torch.ones(2560)))
    assert sizes_of(recording) == [(KIB, 60 * KIB)]


@pytest.mark.parametrize("last_kept", [34, 38])
def test_a_pile_that_stops_growing_late_is_no_pass(recording, command, last_kept):
    kept = []
    with inductor_mem.record(recording):
        train(nn.Linear(8, 8), 44, lambda number: number < last_kept and kept.append(torch.ones(256)))
    assert "nothing has freed or replaced it" in check(command, recording, passes=False)
    assert "grows by 0 B to 1.0 KiB a step" in command("check", recording, "--max-leak", "1KiB", status=0)


@leaking_and_clean
@pytest.mark.parametrize("heads", [4, 20, 40])
def test_a_leak_that_moves_from_module_to_module(recording, command, heads, is_leaking):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(nn.Linear(8, 64) for _ in range(heads))

        def forward(self, x, head):
            return self.heads[head](x)

    model, kept = Model(), []
    with inductor_mem.record(recording), torch.no_grad():
        for number in range(40):
            kept += [model(torch.ones(4, 8), number * heads // 40)] * is_leaking
            inductor_mem.step()
    leaks = [(each.bytes_per_step, each.held_bytes, each.label.module) for each in host_of(recording).leaks]
    assert leaks == [(KIB, 40 * KIB, "heads")] * is_leaking
    check(command, recording, passes=not is_leaking)


def test_a_leak_in_the_first_of_two_stages(recording):
    model, kept = nn.Linear(8, 8), []
    optimizers = [torch.optim.SGD(model.parameters()) for _ in range(2)]
    with inductor_mem.record(recording):
        for number in range(40):
            kept += [torch.ones(256)] if number < 10 else []
            optimizers[number >= 10].step()
    assert sizes_of(recording) == [(KIB, 10 * KIB)]


@leaking_and_clean
def test_a_leak_among_the_requests_of_many_threads(recording, command, is_leaking):
    model, kept = nn.Sequential(nn.Linear(8, 256), nn.Tanh()), []

    @torch.no_grad()
    def serve(_):
        kept.extend([model(torch.ones(64, 8))] * is_leaking)

    with inductor_mem.record(recording), concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(300)))
    assert [size for size, _ in sizes_of(recording)] == [pytest.approx(64 * KIB, rel=0.1)] * is_leaking
    check(command, recording, passes=not is_leaking)


def test_threads_do_not_outrun_a_slow_sample(recording):
    """A sample lists the process's mappings whenever they have changed, which here takes longer than many requests."""
    model, mappings = nn.Linear(8, 8), [mmap.mmap(-1, 1) for _ in range(3000)]

    def serve(_):
        mappings.append(mmap.mmap(-1, 1))
        model(torch.ones(4, 8))

    with inductor_mem.record(recording), concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(300)))
    events = read_recording(recording / "rank-0").devices[-1].events
    calls_before = np.cumsum(events["action"] == Action.MODEL_CALL)[events["action"] == Action.SAMPLE]
    assert set(calls_before) >= {128, 160, 192, 224, 256}


@leaking_and_clean
def test_the_host_is_sampled_although_python_never_gets_its_turn(recording, command, monkeypatch, is_leaking):
    monkeypatch.setattr(tracker.gpu_sampler, "sample_if_due", lambda native: False)
    model, kept = nn.Linear(8, 8), []
    with inductor_mem.record(recording):
        train(model, 24, lambda number: kept.extend([mmap.mmap(-1, 4 * MIB)] * is_leaking))
    growth = [each.bytes_per_step for each in host_of(recording).outside]
    assert growth == [pytest.approx(4 * MIB * is_leaking, rel=0.1)]
    check(command, recording, passes=not is_leaking)


def test_modules_that_are_named_late_take_no_steps_from_the_search(recording):
    """Python names modules a moment after their first call. On a busy machine that may be most of a loop later."""
    model, is_held, may_name = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), threading.Event(), threading.Event()

    def keep_busy():
        with tracker.lock:
            is_held.set()
            may_name.wait()

    with inductor_mem.record(recording), torch.no_grad():
        model = copy.deepcopy(model)
        (busy := threading.Thread(target=keep_busy)).start()
        is_held.wait()
        for number in range(25):
            if number == 18:
                may_name.set()
                busy.join()
            model(torch.ones(4, 8))
    assert [(each.bytes_per_step, each.steps) for each in host_of(recording).outside] == [(0, 12)]


def test_a_cell_that_is_called_for_each_token_of_a_step_is_no_leak(recording, command):
    cell, choose = nn.RNNCell(8, 8), random.Random(0)
    optimizer = torch.optim.SGD(cell.parameters())
    with inductor_mem.record(recording):
        for _ in range(12):
            state = None
            for _ in range(choose.randint(5, 60)):
                state = cell(torch.ones(8), state)
            state.sum().backward()
            optimizer.step()
    assert "in 12 steps" in check(command, recording, passes=True)


def test_results_that_take_the_place_of_older_blocks_are_no_leak(recording, command):
    with inductor_mem.record(recording):
        buffer = collections.deque((torch.zeros(256) for _ in range(100)), maxlen=100)
        train(nn.Linear(8, 8), 20, lambda number: buffer.append(torch.ones(256)))
    check(command, recording, passes=True)


def test_old_blocks_that_are_freed_all_at_once_do_not_hide_a_leak(recording):
    kept = []
    with inductor_mem.record(recording):
        old = [torch.zeros(256) for _ in range(100)]
        train(nn.Linear(8, 8), 20, lambda number: (kept.append(torch.ones(256)), number == 15 and old.clear()))
    assert sizes_of(recording) == [(KIB, 19 * KIB)]  # the twentieth is made after the last step


@pytest.mark.parametrize("epochs", [1, 3])
def test_batches_that_are_sorted_by_length_are_not_called_a_leak(recording, command, epochs):
    model = nn.Linear(8, 64)
    optimizer = torch.optim.SGD(model.parameters())
    with inductor_mem.record(recording):
        for rows in [*range(4, 16)] * epochs:
            output = model(torch.ones(rows, 8))
            output.sum().backward()
            optimizer.step()
    assert host_of(recording).leaks == []
    # Within one epoch, it might as well be a conversation that gets ever longer.
    assert ("along with the model's inputs" in check(command, recording, passes=epochs > 1)) == (epochs == 1)


@leaking_and_clean
@pytest.mark.parametrize("epochs", [1, 3])
def test_sorted_requests_that_are_padded_are_no_leak_but_a_log_of_them_is(recording, command, epochs, is_leaking):
    model = nn.Embedding(100, 32)
    with inductor_mem.record(recording), torch.no_grad():
        for _ in range(epochs):
            lengths = torch.empty(0)
            for length in range(24, 80, 2):
                tokens = torch.ones(length, dtype=torch.int32)
                model(nn.functional.pad(tokens, (0, -length % 16)).long())
                if is_leaking:
                    lengths = torch.cat([lengths, torch.tensor([length])])
    assert [each.bytes_per_step for each in host_of(recording).leaks] == [4] * is_leaking
    check(command, recording, passes=epochs > 1 and not is_leaking)


@leaking_and_clean
@pytest.mark.parametrize("is_dropped", [False, True], ids=["kept", "dropped"])
def test_a_history_that_is_fed_to_the_model_is_no_pass(recording, command, is_dropped, is_leaking):
    model = nn.Linear(64, 2).requires_grad_(False)

    def serve():
        history = torch.empty(0, 64)
        for _ in range(24):
            history = torch.cat([history if is_leaking else history[-8:], torch.ones(4, 64)])
            model(history)
        return None if is_dropped else history

    with inductor_mem.record(recording):
        _ = serve()
    assert [each.bytes_per_step for each in host_of(recording).suspects] == [torch.ones(4, 64).nbytes] * is_leaking
    assert ("never trimmed" in check(command, recording, passes=not is_leaking)) == is_leaking


def test_the_mask_that_grows_beside_a_generations_cache_is_no_leak(recording, command):
    class Masked(Decoder):
        def forward(self, x, cache, mask):
            return super().forward(x, cache)

    @torch.no_grad()
    def generate():
        x, cache = torch.zeros(4, 8), {}
        for length in range(4, 28):
            x = model(x, cache, torch.ones(length))

    model = Masked()
    with inductor_mem.record(recording):
        generate()
    check(command, recording, passes=True)


class Caching:
    def __init__(self, length, is_leaking):
        self.length, self.is_leaking, self.cache = length, is_leaking, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.cache += [b"x" * (2 * MIB)] * self.is_leaking
        time.sleep(0.02)
        return torch.ones(8)


@leaking_and_clean
@pytest.mark.parametrize("epochs", [1, 3])
def test_a_cache_in_a_worker_is_found_in_a_job_of_seconds(recording, command, is_leaking, epochs):
    model = nn.Linear(8, 8)
    loader = torch.utils.data.DataLoader(Caching(48, is_leaking), num_workers=1, multiprocessing_context="fork")
    batches = itertools.chain.from_iterable([loader] * epochs)
    with inductor_mem.record(recording):
        train(model, 48 * epochs, lambda number: next(batches))
    growth = {each.memory: each.bytes_per_step for each in host_of(recording).growing_outside}
    assert growth == ({"workers": pytest.approx(2 * MIB, rel=0.3)} if is_leaking else {})
    assert ("until they restart" in check(command, recording, passes=not is_leaking)) == (is_leaking and epochs > 1)


@leaking_and_clean
def test_batches_that_are_kept_in_shared_memory_are_growth_outside(recording, command, is_leaking):
    model, kept = nn.Linear(8, 8), []
    batches = iter(torch.utils.data.DataLoader(torch.ones(1, MIB).expand(24, MIB), num_workers=1))
    with inductor_mem.record(recording):
        train(model, 24, lambda number: kept.extend([next(batches)] * is_leaking))  # which never reads them
    assert all(each.is_shared() for each in kept)
    growth = [each.bytes_per_step for each in host_of(recording).growing_outside]
    assert growth == [pytest.approx(each.nbytes, rel=0.1) for each in kept[:1]]
    assert ("data loader's workers" in check(command, recording, passes=not is_leaking)) == is_leaking


@leaking_and_clean
def test_a_loop_that_is_too_short_to_search_passes_only_if_nothing_grew(recording, command, is_leaking):
    model, kept = nn.Linear(8, 64), []
    with inductor_mem.record(recording):
        train(model, 8)
        with torch.no_grad():
            for _ in range(3):
                kept.extend([model(torch.ones(4, 8))] * is_leaking)
    device = host_of(recording)
    assert (device.leaks, [each.bytes_per_step for each in device.suspects]) == ([], [KIB] * is_leaking)
    assert ("cannot tell" in check(command, recording, passes=not is_leaking)) == is_leaking
    assert ("no leak" in command("report", recording, status=0)) != is_leaking
    command("check", recording, "--device", "cpu", "--max-leak", "1KiB", status=0)


SUM_OF_LOSSES = """
    import resource, sys, torch
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(40)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    total = 0
    for step in range(400):
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss if sys.argv[1] == "True" else loss.item()
        if step in (199, 399):
            with open("/proc/self/status") as status:
                print(next(line for line in status if line.startswith("RssAnon")).split()[1])
"""


@leaking_and_clean
def test_a_sum_of_losses_leaks_outside_the_allocator(tmp_path, command, is_leaking):
    """It has a process of its own, since the free heap of this one would hide the growth."""
    script = write_script(tmp_path, SUM_OF_LOSSES)
    printed = cli("run", "-o", "run.imem", script, is_leaking, cwd=tmp_path, INDUCTOR_MEM_CPU_ALLOCATOR="always").stdout
    before, after = map(int, printed.split())
    device = host_of(tmp_path / "run.imem")
    growth = [(each.memory, each.bytes_per_step) for each in device.growing_outside]
    assert (device.leaks, growth) == ([], [("host", pytest.approx((after - before) * KIB / 200, rel=0.1))] * is_leaking)
    assert ("outside the tracked allocators" in check(command, "run.imem", passes=not is_leaking)) == is_leaking
    assert ("no leak" in command("report", "run.imem", status=0)) != is_leaking


OUR_OWN_GROWTH = """
    import torch, inductor_mem
    inductor_mem.config.cpu_allocator = "always"
    layers = (torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in range(12))
    model, kept = torch.nn.Sequential(*layers), []
    with inductor_mem.record("labels.imem"):
        for step in range(300):
            with inductor_mem.tag(f"{step} {'x' * 3000}"):
                model(torch.ones(2 + step * 7 % 300, 8)).sum().backward()
    with inductor_mem.record("tensors.imem"):
        for step in range(40):
            kept.append(torch.ones(300_000))
            inductor_mem.step()
"""


def test_our_own_labels_and_tracked_tensors_are_not_growth_outside(tmp_path):
    python(write_script(tmp_path, OUR_OWN_GROWTH), cwd=tmp_path)
    labels, tensors = host_of(tmp_path / "labels.imem"), host_of(tmp_path / "tensors.imem")
    assert [each.bytes_per_step for each in (*labels.outside, *tensors.outside)] == [0, 0]
    assert [each.bytes_per_step for each in tensors.leaks] == [1_200_000]


@pytest.mark.slow
def test_a_few_planted_jobs():
    printed = python(PROJECT / "tests" / "planted_jobs.py", 5).stdout
    assert "cannot tell" not in printed
    assert printed.count("with a leak: {'leak'") == printed.count("without a leak: {'clean'") == 1
