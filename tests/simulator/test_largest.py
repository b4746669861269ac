"""`predict --largest`. Planted jobs try the search, and the guide and a few scripts try the whole command."""

import dataclasses
import json
import random

import pytest
from helpers import PROJECT, cli, report_of, write_script

from inductor_mem import InductorMemError
from inductor_mem.analysis.advice.arena import EMPTY_CACHE, reserved_for
from inductor_mem.launch.predict.largest import answers
from inductor_mem.launch.predict.largest.answers import Run
from inductor_mem.launch.predict.largest.command import cards_in, search
from inductor_mem.launch.predict.largest.requests import Requests
from inductor_mem.launch.predict.largest.search import Card, Trial
from inductor_mem.simulator import profiles

MIB, GIB = 2**20, 2**30
SMALL, LARGE = Card("small", 14 * GIB, False), Card("large", 78 * GIB, True)
VERDICTS = {"room": "fits", "ran out": "does not fit"}


def training(activation, layers=4):
    """Return the names and sizes of blocks. The first mention of a name allocates, and the second frees."""
    saved = [(("saved", layer), activation) for layer in range(layers)]
    logits, gradient, state = ("logits", 3 * activation), ("gradient", 4 * activation), ("state", 2 * GIB)
    return [("weights", GIB), *saved, logits, logits, gradient, gradient, *saved, state]


JOBS = {
    "batch": lambda value: training(value * 9 * MIB),
    "flat at first": lambda value: training(value * MIB),
    "one less": lambda value: training((value - 1) * 9 * MIB + 512),
    "square": lambda value: [("tokens", value * MIB), *training(value**2 * 5000)],
    "layers": lambda value: [(layer, 96 * MIB) for layer in range(value)],
}


def run_of(card, value, outcome, blocks):
    numbers = {name: number for number, name in enumerate(dict(blocks))}
    live, peak = {}, 0
    for name, size in blocks:
        live[name] = 0 if name in live else size
        peak = max(peak, sum(live.values()))
    requests = Requests(dict(blocks), [numbers[name] for name, _ in blocks], [0] * len(numbers))
    return Run(Trial(card, value, outcome, peak, requests), VERDICTS.get(outcome, "cannot tell"), f"said of {value}")


def on_allocator(job):
    def run(card, value):
        reserved = reserved_for([(name, size, 0) for name, size in job(value)], False, card.room)
        is_close = not card.is_checked and reserved > card.room - 256 * MIB
        outcome = "ran out" if reserved > card.room else "close call" if is_close else "room"
        blocks = job(value)
        return run_of(card, value, outcome, blocks[: 2 * len(blocks) // 3] if outcome == "ran out" else blocks)

    return run


def planted(outcome_of, job=JOBS["batch"]):
    return lambda card, value: run_of(card, value, outcome_of(value), job(value))


def values_of(answer):
    return [each.trial.value for each in answer.runs]


@pytest.mark.parametrize("name", JOBS)
def test_few_runs_find_the_largest_value_and_fewer_on_the_next_card(name):
    run, values = on_allocator(JOBS[name]), range(1, 20_000)
    for answer, most in zip(search([SMALL, LARGE], values, run), (5 if name == "one less" else 4, 2), strict=True):
        assert len(answer.runs) <= most
        assert {answer.largest, answer.largest + 1} <= set(values_of(answer))
        higher = range(answer.largest + 1, answer.largest + 40, 3)
        assert "fits" not in {run(answer.card, value).verdict for value in higher}


def test_a_card_whose_kernels_need_more_than_the_last_cards():
    def run(card, value):
        workspace = [("workspace", value * 20 * MIB)] * (card == LARGE)
        return on_allocator(lambda value: [*workspace, *JOBS["batch"](value)])(card, value)

    _, answer = search([SMALL, LARGE], range(1, 5000), run)
    assert len(answer.runs) <= 5
    assert [run(LARGE, answer.largest + more).verdict for more in (0, 1)] == ["fits", "does not fit"]


@pytest.mark.parametrize("seed", range(8))
def test_the_answer_is_right_however_wrong_the_aim(seed):
    draw = random.Random(seed)
    low = draw.choice([1, 2, 100])
    values = range(low, low + 4000)
    for limit in (low - 1, low, values[-2], values[-1], draw.choice(values)):
        (answer,) = search([LARGE], values, planted(lambda value: "room" if value <= limit else "ran out"))  # noqa: B023
        tried = values_of(answer)
        assert answer.largest == (limit if limit in values else None)
        assert {limit, limit + 1} & set(values) <= set(tried) <= set(values)
        assert len(set(tried)) == len(tried) <= 25


def test_the_many_copies_of_autotuning_are_not_taken_for_more_layers():
    def job(value):
        copies = [(("copy", value, turn // 2), value * MIB) for turn in range(400)]
        return [*copies, *JOBS["batch"](value)]

    assert len(search([LARGE], range(1, 5000), on_allocator(job))[0].runs) == 4


def test_a_close_call_far_below_the_limit_does_not_end_the_search():
    run = on_allocator(JOBS["batch"])
    (usual,) = search([LARGE], range(1, 5000), run)
    close = planted(lambda value: "close call" if value == values_of(usual)[1] else run(LARGE, value).trial.outcome)
    assert search([LARGE], range(1, 5000), close)[0].largest == usual.largest


def shown(found, capsys):
    answers.show(found)
    (card,) = answers.as_json(found, range(1, 513))["cards"]
    return card["verdict"], card["largest"], card["ran_up_to"], " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("outcome_of", "expected", "words"),
    [
        (lambda value: "room", ("fits", 512, 512), "the range ends"),
        (lambda value: "room" if value < 41 else "close call", ("fits", 40, 40), "41 is a close call"),
        (lambda value: "ran out", ("does not fit", None, None), "small none 14.0 GiB 1 does not fit"),
        (lambda value: "close call", ("cannot tell", None, None), "small: With 1, said of 1"),
        (lambda value: "room" if value < 3 else "no result", ("cannot tell", None, 2), "small: 2 fits. With 4, said"),
    ],
)
def test_what_the_table_and_the_json_say(capsys, outcome_of, expected, words):
    *said, table = shown(search([SMALL], range(1, 513), planted(outcome_of)), capsys)
    assert tuple(said) == expected
    assert words in table
    assert "Not checked on hardware: small." in table


def test_a_value_that_ran_with_a_doubt_is_no_answer(capsys):
    def run(card, value):
        found = planted(lambda value: "room" if value < 41 else "ran out")(card, value)
        return dataclasses.replace(found, verdict="cannot tell") if 2 < value < 41 else found

    *said, table = shown(search([LARGE], range(1, 513), run), capsys)
    assert said == ["cannot tell", None, 40]
    assert "large cannot tell" in table
    assert "With 40, said of 40" in table


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (lambda value: training(GIB), "does not change the memory"),
        (lambda value: training(min(value, 40) * 64 * MIB), "does not change the memory"),
        (lambda value: training(GIB * value if value < 9 else 0), "does not grow with the value"),
    ],
)
def test_the_end_of_the_range_is_no_answer_if_the_memory_did_not_follow(job, cause):
    with pytest.raises(InductorMemError, match=cause):
        search([LARGE], range(1, 513), planted(lambda value: "room", job))


def test_a_peak_that_falls_within_a_narrow_range_is_no_answer():
    run = planted(lambda value: "room", lambda value: training(GIB if value < 120 else 0))
    with pytest.raises(InductorMemError, match="does not grow with the value"):
        search([LARGE], range(100, 151), run)


@pytest.mark.parametrize("end", [600, 4096])
@pytest.mark.parametrize("size_of", [lambda value: min(value, 300), lambda value: value * (value <= 300)])
def test_too_little_data_for_the_batch_soon_ends_the_search_with_no_answer(size_of, end):
    def job(value):
        tried.add(value)
        return training(size_of(value) * 3 * MIB) if size_of(value) else [("weights", GIB)]

    tried = set()
    with pytest.raises(InductorMemError, match="enough data"):
        search([SMALL], range(1, end + 1), on_allocator(job))
    assert len(tried) <= 8


def test_a_value_that_stays_below_the_optimizers_peak_is_an_answer():
    (answer,) = search([LARGE], range(1, 65), on_allocator(JOBS["flat at first"]))
    assert (answer.largest, len({each.trial.peak_bytes for each in answer.runs})) == (64, 1)


@pytest.mark.parametrize(
    ("between", "stream", "room", "most"),
    [([], 0, 99, 70), ([], 0, 69, 40), ([], 0, 39, 40), ([], -1, 69, 70), ([(EMPTY_CACHE, 0, 0)], 0, 99, 40)],
)
def test_the_model_of_the_allocator_gives_back_free_segments_when_it_must(between, stream, room, most):
    requests = [(1, 30 * MIB, stream), (1, 30 * MIB, stream), *between, (2, 40 * MIB, 0)]
    assert reserved_for(requests, False, room * MIB) == most * MIB


def test_a_card_that_is_named_twice_is_searched_once():
    assert [each.gpu for each in cards_in("t4, h100,Tesla T4")] == ["Tesla T4", "h100"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--largest 1..8 job.py 4", "needs {} among"),
        ("--largest 1..8 job.py {} --also={}", "2 times"),
        ("--largest 8..1 job.py {}", "is empty"),
        ("--largest 0..8 job.py {}", "from 1 up"),
        ("--largest 512 job.py {}", "such as 1..512"),
        ("--largest 1..8 --gpu l4,a100 job.py {}", "no GPU named 'a100'"),
        ("--largest 1..8 -o a.imem job.py {}", "takes no -o"),
        ("--largest 1..8 gone.py {}", "no such script"),
        ("--largest 1..8 --plan gone.toml job.py {}", "gone.toml"),
        ("--gpu l4,h100 job.py", "only with --largest"),
        ("--json job.py", "needs --largest"),
    ],
)
def test_bad_input_is_one_line_and_runs_nothing(tmp_path, words, cause):
    write_script(tmp_path, "print('ran')")
    outcome = cli("predict", *words.split(), cwd=tmp_path, status=2)
    (line,) = outcome.stderr.splitlines()
    assert cause in line
    assert (outcome.stdout, [each.name for each in tmp_path.iterdir()]) == ("", ["job.py"])


@pytest.mark.cuda_build
def test_json_of_a_module_whose_memory_grows_with_the_square(tmp_path):
    card = dataclasses.replace(profiles.find("h100")[1], total_bytes=11 * GIB, context_bytes=GIB)
    (tmp_path / "card.toml").write_text(card.as_toml())
    script = """
        import sys, torch
        print("noise"); open("saved", "w").close()
        side = int(sys.argv[1].removeprefix("--side="))
        kept = [torch.empty(size << 21, dtype=torch.uint8, device="cuda") for size in (100, side * side)]
    """
    write_script(tmp_path, script)
    words = ("--largest", "20..500", "--gpu", "card.toml", "--json", "-m", "job", "--side={}")
    (found,) = json.loads(cli("predict", *words, cwd=tmp_path).stdout)["cards"]
    assert (found["largest"], found["next"]["value"], found["next"]["verdict"]) == (70, 71, "does not fit")
    assert len(found["runs"]) == 4
    assert sorted(each.name for each in tmp_path.iterdir()) == ["card.toml", "job.py"]


@pytest.mark.cuda_build
@pytest.mark.parametrize("card", ["t4"])
@pytest.mark.exhaustive("t4")
def test_a_plan_applies_to_every_run(tmp_path, card):
    (tmp_path / "plan.toml").write_text('version = 2\n[models.Sequential]\nrecompute = ["1", "2", "3", "4"]\n')
    job = (PROJECT / "examples" / "sized_training.py", "--batch-size", "{}")
    words = ("predict", "--largest", "25..26", "--gpu", card, "--json")
    assert json.loads(cli(*words, *job, cwd=tmp_path, status=1).stdout)["cards"][0]["verdict"] == "does not fit"
    assert json.loads(cli(*words, "--plan", "plan.toml", *job, cwd=tmp_path).stdout)["cards"][0]["largest"] == 26


@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("script", "status", "last"),
    [
        ("raise ValueError('too odd')", 1, "gave no result"),
        ("import argparse as a; a.ArgumentParser().error('too odd')", 2, "with 2"),
    ],
)
def test_a_job_that_fails_shows_its_output(tmp_path, script, status, last):
    outcome = cli("predict", "--largest", "1..8", write_script(tmp_path, script), "{}", cwd=tmp_path, status=status)
    assert "too odd" in outcome.stderr
    assert last in outcome.stderr.splitlines()[-1]


@pytest.mark.cuda_build
def test_a_job_that_never_settles_ends_with_the_input_that_set_its_peak(tmp_path):
    script = """
        import itertools, torch
        model = torch.nn.Linear(512, 4096).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for step in itertools.count():
            model(torch.empty(3000 if step == 7 else 1000 + step % 3 * 300, 512, device="cuda")).sum().backward()
            optimizer.step()
    """
    last = cli("predict", "--gpu", "t4", write_script(tmp_path, script), cwd=tmp_path).stderr.splitlines()[-1]
    assert last.startswith("inductor-mem: cannot tell")
    assert "step 7 set the peak, with the input float32[3000, 512]" in last
    assert "this card was not checked on hardware" in last
    assert report_of(tmp_path / "predicted.imem")["devices"][0]["steps"] == 108
