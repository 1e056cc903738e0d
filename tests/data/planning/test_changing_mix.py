"""Weights that follow a schedule, and mixes that change on a resume, counted from the batches that reach a model."""

import json
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_llm import MLMDataModule, PretrainDataModule, SFTDataModule, Source, UserError
from lightning_llm.cli import main
from lightning_llm.data.planning.ordering import Ordering
from lightning_llm.data.weights import in_tokens, shares_over_run
from tests.data.cleaning.texts import changed, made_up
from tests.harness.launch import launch, succeed, write_config
from tests.harness.promises import metrics
from tests.harness.tiny import LLAMA, SGD, check_same_weights, documents, exported, sequences_of, trainer, write_jsonl

ALLOWED = {"allow_mix_change": True}


class Recorder(L.LightningModule):
    """Notes the sequences of each step, as text."""

    def __init__(self, max_tokens=None):
        super().__init__()
        self.weight, self.max_tokens = torch.nn.Parameter(torch.zeros(())), max_tokens
        self.steps, self.places, self.held_out = defaultdict(list), defaultdict(list), []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)

    def training_step(self, batch, index):
        if not (own := batch["batch_info"].micro_batch).is_filler:
            self.steps[self.global_step] += texts_in(batch)
            self.places[self.global_step + 1] += [origin for piece in own.pieces for origin in piece.origins]
        return self.weight * 0

    def validation_step(self, batch, index):
        self.held_out += texts_in(batch)


def texts_in(batch):
    return [bytes(each for each in ids if each < 256).decode(errors="ignore") for ids in sequences_of(batch)]


class Run:
    """Each `fit` takes more steps from the last checkpoint, and gives the sequences of those steps."""

    def __init__(self, folder, task=PretrainDataModule, **options):
        self.folder, self.task, self.checkpoint, self.taken, self.places = folder, task, None, 0, {}
        self.options = {"tokenizer": "bytes", "max_length": 80, "batch_tokens": 160, "batches_per_step": 2} | options

    def fit(self, train, steps, max_tokens=None, epochs=-1, **options):
        self.data, self.module = self.task(train, **self.options | options), Recorder(max_tokens)
        fitting = trainer(self.folder, max_steps=self.taken + steps, max_epochs=epochs, limit_val_batches=0)
        fitting.fit(self.module, self.data, ckpt_path=self.checkpoint)
        self.taken, self.places = fitting.global_step, self.places | self.module.places
        self.checkpoint = self.folder / f"checkpoints/step-{self.taken}.ckpt"
        fitting.save_checkpoint(self.checkpoint)
        return [text for step in self.module.steps.values() for text in step]

    def held_out(self, train):
        data, module = self.task(train, **self.options), Recorder()
        trainer(self.folder).validate(module, data, ckpt_path=self.checkpoint, verbose=False)
        return module.held_out

    def branch(self, folder):
        other = Run(folder, self.task, **self.options)
        other.checkpoint, other.taken = self.checkpoint, self.taken
        return other


def write_source(folder, number, count, files=1):
    """Every text of source N begins with `N.`"""
    texts = documents(count, number)
    for file in range(files):
        write_jsonl(folder / f"s{number}" / f"{number}-{file}.jsonl", texts[file::files])
    return texts


def weighted(folder, weights):
    return [Source(folder / f"s{number}", weight=weight) for number, weight in weights.items()]


def of_source(texts, number):
    return [text for text in texts if text.startswith(f"{number}.")]


def share(texts, number):
    return sum(len(text.encode()) + 1 for text in of_source(texts, number)) / sum(len(t.encode()) + 1 for t in texts)


def check_no_early_repeat(taken, available):
    """The sequence is whole passes over the source, and the start of another."""
    for start in range(0, len(taken), len(available)):
        own = taken[start : start + len(available)]
        assert len(set(own)) == len(own)
        assert set(own) <= set(available)


@pytest.mark.parametrize("window_size", [9000, 10**6])
def test_with_fixed_weights_a_source_is_used_up_before_any_of_it_comes_again(tmp_path, window_size):
    texts = [write_source(tmp_path, number, count) for number, count in enumerate([250, 70, 45])]
    run = Run(tmp_path, window_size=window_size)
    taken = run.fit(weighted(tmp_path, {0: 2, 1: 1, 2: 1}), 1000, epochs=2)
    taken += run.fit(weighted(tmp_path, {0: 1, 1: 1, 2: 1}), 30, **ALLOWED)
    for number, own in enumerate(texts):
        check_no_early_repeat(of_source(taken, number), own)
    assert len(of_source(taken, 2)) > 5 * 45


def test_a_run_that_began_with_its_passes_together_goes_on_so(tmp_path, monkeypatch):
    for number, count in enumerate([100, 20]):
        write_source(tmp_path, number, count)
    sources, run = weighted(tmp_path, {0: 1, 1: 1}), Run(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Ordering, "keeps_passes_apart", False)
        expected, first = Run(tmp_path / "unbroken").fit(sources, 12), run.fit(sources, 5)
    checkpoint = torch.load(run.checkpoint)
    checkpoint["PretrainDataModule"]["order"]["version"] = 2
    torch.save(checkpoint, run.checkpoint)
    assert first + run.fit(sources, 7) == expected != Run(tmp_path / "new").fit(sources, 12)


def test_a_schedule_is_straight_between_its_points_and_level_outside_them():
    weights = [1, in_tokens([["10%", 0], [0.5, 4], ["0.5K", 1]], 1000, "a")]
    starts, shares = shares_over_run(weights)
    for tokens, weight in {0: 0, 99: 0, 305: 2.05, 495: 3.95, 500: 1, 10**12: 1}.items():
        assert shares[1, starts.searchsorted(tokens, "right") - 1] == pytest.approx(weight / (1 + weight), abs=0.01)


@pytest.mark.parametrize(("window_size", "quota"), [(12_000, None), (10**6, None), (10**6, 300)])
def test_the_shares_follow_a_schedule_over_epochs_and_across_a_resume(tmp_path, window_size, quota):
    """Source 1 comes in over the second quarter, and source 2 ends at three quarters."""
    texts = [write_source(tmp_path, number, count) for number, count in enumerate([300, 200, 900, 40])]
    weights = {0: 1, 1: [["25%", 0], ["50%", 2]], 2: [[45_000, 1], [45_000, 0]]}
    sources = weighted(tmp_path, weights) + [Source(tmp_path / "s3", quota=quota)] * bool(quota)
    run = Run(tmp_path, window_size=window_size, batch_tokens=320)
    taken = run.fit(sources, 40, 60_000) + run.fit(sources, 80, 60_000)
    assert taken == Run(tmp_path / "unbroken", **run.options).fit(sources, 120, 60_000)
    stretches, tokens = defaultdict(list), 0
    for text in taken:
        stretches[tokens // 7500] += [text] * (not text.startswith("3."))
        tokens += len(text.encode()) + 1
    expected = [(0, 0.5), (0, 0.5), (0.19, 0.405), (0.425, 0.287), (0.5, 0.25), (0.5, 0.25), (2 / 3, 0), (2 / 3, 0)]
    for number, shares in enumerate(expected):
        assert [share(stretches[number], source) for source in (1, 2)] == pytest.approx(shares, abs=0.03)
    for number in range(3):
        check_no_early_repeat(of_source(taken, number), texts[number])


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ([1, 2], "list of .place, weight"),
        ([["50%", -1]], "zero or above"),
        ([["120%", 1]], "not within the run"),
        ([["soon", 1]], "number of tokens"),
        ([["2K", 1], ["1K", 1]], "in the order of the run"),
        ([["50%", 1]], "Set the model's max_tokens"),
        ([["1K", 1], ["2K", 0]], "After 2,000 tokens every weight is zero"),
    ],
)
def test_a_wrong_schedule_is_refused_with_its_cause(weight, message):
    with pytest.raises(UserError, match=message):
        PretrainDataModule(Source([{"text": "a"}], weight=weight), tokenizer="bytes").report()


def test_a_change_is_refused_unless_it_is_allowed_and_no_other_comes_with_it(tmp_path):
    for number in range(2):
        write_source(tmp_path, number, 40)
    (run := Run(tmp_path)).fit(weighted(tmp_path, {0: 1, 1: 1}), 2)
    with pytest.raises(UserError, match=r"weight was \[1, 1\] and is now \[1, 2\].*set data.allow_mix_change to true"):
        run.fit(weighted(tmp_path, {0: 1, 1: 2}), 2)
    with pytest.raises(UserError, match=r"checkpoint: seed was 0 and is now 1\. Change"):
        run.fit(weighted(tmp_path, {0: 1, 1: 2}), 2, seed=1, **ALLOWED)
    checkpoint = torch.load(run.checkpoint)
    del checkpoint["PretrainDataModule"]["mix"]
    torch.save(checkpoint, run.checkpoint)
    with pytest.raises(UserError, match="first resume with the old one"):
        run.fit(weighted(tmp_path, {0: 1, 1: 2}), 2, **ALLOWED)
    run.fit(weighted(tmp_path, {0: 1, 1: 1}), 1)
    run.fit(weighted(tmp_path, {0: 1, 1: 2}), 1, **ALLOWED)


@pytest.mark.parametrize("window_size", [9000, 10**6])
def test_new_weights_and_a_new_source_hold_from_the_next_step_and_later_resumes_are_exact(tmp_path, window_size):
    texts = [write_source(tmp_path, number, count, 3) for number, count in enumerate([700, 90, 400])]
    run, later = Run(tmp_path, window_size=window_size, val_size=9), weighted(tmp_path, {2: 5, 0: 3, 1: 2})
    before = run.fit(earlier := weighted(tmp_path, {0: 3, 1: 2}), 31)
    held_out, unbroken = run.held_out(earlier), run.branch(tmp_path / "branch").fit(later, 100, **ALLOWED)
    after = run.fit(later, 7, **ALLOWED) + run.fit(later, 40, **ALLOWED) + run.fit(later, 53)
    assert after == unbroken
    assert [share(after, number) for number in range(3)] == pytest.approx([0.3, 0.2, 0.5], abs=0.02)
    assert share(after[:150], 2) == pytest.approx(0.5, abs=0.1)
    assert run.held_out(later) == held_out
    for number, own in enumerate(texts):
        check_no_early_repeat(of_source(before + after, number), [text for text in own if text not in held_out])
    for step in (1, 31, 32, 60):
        assert [(each["file"], each["line"]) for each in run.data.records_at(step)] == run.places[step]


mixes = st.tuples(st.sets(st.integers(0, 5), min_size=1), st.none() | st.integers(1, 4), st.integers(1, 9))


@settings(max_examples=10)
@given(st.lists(mixes, min_size=2, max_size=4), st.sampled_from([4000, 10**6]), st.booleans(), st.booleans())
def test_whatever_comes_and_goes_each_record_comes_once_before_any_comes_twice(
    tmp_path_factory, stages, window_size, dedup, shuffle
):
    """Six files of two sources come and go. In the end all are there, without weights, to the end of the epoch."""
    folder = tmp_path_factory.mktemp("mix")
    texts = [documents(100, number, 4) for number in range(6)]
    run, taken = Run(folder, window_size=window_size, dedup=dedup, shuffle=shuffle, batch_tokens=80), []
    for files, weight, steps in [*stages, (set(range(6)), None, 1000)]:
        for number, own in enumerate(texts):
            path = write_jsonl(folder / f"s{number % 2}" / f"{number}.jsonl", own)
            path.unlink() if number not in files else None
        sources = [Source(folder / f"s{n}", weight=weight and weight**n) for n in {number % 2 for number in files}]
        own = run.fit(sources, min(steps, 3) if steps < 1000 else steps, epochs=1, **ALLOWED)
        assert set(own) <= {text for number in files for text in texts[number]}
        taken += own
    assert Counter(taken) == Counter(text for own in texts for text in own)


def test_a_source_is_used_up_across_its_files_when_one_is_deleted_and_one_added(tmp_path):
    texts, other = write_source(tmp_path, 0, 120, 4), write_source(tmp_path, 1, 900)
    run, sources = Run(tmp_path), weighted(tmp_path, {0: 1, 1: 1})
    before = run.fit(sources, 10)
    (tmp_path / "s0/0-1.jsonl").unlink()
    write_jsonl(tmp_path / "s0/new.jsonl", [*(added := [f"0.new {number}" for number in range(30)]), *before[:9]])
    after = run.fit(sources, 60, cache_dir=tmp_path / "empty", **ALLOWED)
    present = [text for text in texts if text not in texts[1::4]] + added
    check_no_early_repeat([text for text in of_source(before, 0) + of_source(after, 0) if text in present], present)
    check_no_early_repeat(of_source(before + after, 1), other)
    assert len(of_source(after, 0)) > 2 * len(present)
    assert not set(after) & set(texts[1::4])
    with pytest.raises(UserError, match=r"0-1\.jsonl can no longer be read"):
        run.data.records_at(3)


@pytest.mark.parametrize("options", [{}, {"isolate_documents": False}, {"window_size": 5000}])
def test_the_pieces_of_long_documents_each_come_once(tmp_path, options):
    texts = [" ".join(f"{number}:{word}" for word in range(150)) for number in range(12)]
    files = [write_jsonl(tmp_path / f"s{number}/a.jsonl", texts[number::3]) for number in range(3)]
    run = Run(tmp_path, **options)
    taken = run.fit(files[:2], 7) + run.fit(files[1:], 4, **ALLOWED) + run.fit(files, 999, epochs=1, **ALLOWED)
    assert Counter("".join(taken)) == Counter("".join(texts))
    if options.get("isolate_documents", True):
        assert Counter(taken) == Counter(text[at : at + 80] for text in texts for at in range(0, len(text) + 1, 80))


def test_chunks_of_masked_lm_do_not_repeat_when_a_file_leaves_their_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lightning_llm.text.masking.Masking.apply", lambda _, chunk, seed: (chunk["input_ids"].astype(int), [0])
    )
    for number in range(4):
        write_jsonl(tmp_path / "in" / f"{number}.jsonl", [f"<{number}.{line}>" for line in range(400)])
    run = Run(tmp_path, MLMDataModule, mask_token="<mask>")
    before = run.fit(tmp_path / "in", 6)
    (tmp_path / "in/1.jsonl").unlink()
    after = run.fit(tmp_path / "in", 999, epochs=1, **ALLOWED)
    counts = Counter(word for text in before + after for word in text.split() if word[0] + word[-1] == "<>")
    assert max(counts.values()) == 1
    assert "<1." not in "".join(after)
    assert sum(not word.startswith("<1.") for word in counts) > 0.75 * 1200


def test_a_new_quota_counts_what_the_epoch_has_taken_and_any_task_may_change(tmp_path):
    for number in range(2):
        write_jsonl(
            tmp_path / f"{number}.jsonl", [{"prompt": text, "completion": "a"} for text in documents(90, number, 3)]
        )
    run = Run(tmp_path, SFTDataModule)
    before = run.fit([Source(tmp_path / "0.jsonl", quota=60), tmp_path / "1.jsonl"], 5)
    after = run.fit([Source(tmp_path / "0.jsonl", quota=80), tmp_path / "1.jsonl"], 999, epochs=1, **ALLOWED)
    assert [len(set(of_source(before + after, number))) for number in range(2)] == [80, 90]
    assert len(before + after) == 170


@pytest.mark.parametrize("window_size", [8000, 10**6])
def test_a_new_source_loses_its_near_copies_of_what_has_trained_or_is_held_out(tmp_path, window_size):
    texts, new = made_up(30, words=100), made_up(5, 1, words=100)
    files = [write_jsonl(tmp_path / "a.jsonl", texts), write_jsonl(tmp_path / "b.jsonl", [*map(changed, texts), *new])]
    run = Run(tmp_path, dedup="near", val_size=4, max_length=800, batch_tokens=800, window_size=window_size)
    taken = run.fit(files[:1], 13, epochs=1)
    taken += run.fit(files, 999, epochs=2, **ALLOWED)
    assert set(taken) | set(run.held_out(files)) == {*texts, *new}


def test_a_change_that_leaves_only_copies_goes_on_with_the_next_epoch(tmp_path):
    texts = write_source(tmp_path, 0, 60)
    files = [write_jsonl(tmp_path / "a.jsonl", texts[:9]), write_jsonl(tmp_path / "b.jsonl", documents(200, 1))]
    run = Run(tmp_path, shuffle=False)
    run.fit(files, 3)
    copies = [files[0], write_jsonl(tmp_path / "c.jsonl", texts[:9])]
    for sources in (files[:1], copies):
        assert set(run.branch(tmp_path / "branch").fit(sources, 4, **ALLOWED)) == set(texts[:9])


def test_files_that_a_hub_gains_are_taken_only_when_a_change_is_allowed(server, tmp_path):
    first = write_source(tmp_path, 0, 60)
    server.publish(tmp_path / "s0")
    run, source = Run(tmp_path), "hf://datasets/owner/name/"
    taken = run.fit(source, 2)
    write_jsonl(tmp_path / "s0/more.jsonl", second := documents(60, 1))
    server.publish(tmp_path / "s0")
    taken += run.fit(source, 2)
    assert set(taken) < set(first)
    assert sorted(taken + run.fit(source, 999, epochs=1, **ALLOWED)) == sorted(first + second)


def test_a_lost_record_of_the_data_is_named(tmp_path):
    for number in range(2):
        write_source(tmp_path, number, 60)
    (run := Run(tmp_path)).fit(tmp_path / "s0", 2)
    shutil.rmtree(tmp_path / "data_state")
    with pytest.raises(UserError, match=r"are not in .*data_state.*Put that folder back"):
        run.fit([tmp_path / "s0", tmp_path / "s1"], 2, **ALLOWED)


def config_of(folder, weights, steps):
    train = [{"path": str(folder / f"s{number}"), "weight": weight} for number, weight in weights.items()]
    data = {"train": train, "max_length": 80, "batch_tokens": 320, "batches_per_step": 2, "window_size": 9000}
    return {
        "model": {"class_path": "lightning_llm.PretrainModule", "init_args": {"model_config": LLAMA, "optimizer": SGD}},
        "data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": data | {"val_size": 5}},
        "trainer": {"max_steps": steps, "callbacks": [{"class_path": "tests.harness.faults.KillSwitch"}]},
        "save_every": 6,
    }


def traced(run, step, capsys):
    capsys.readouterr()
    main(["inspect", f"--config={run / 'config.yaml'}", f"--step={step}", "--json"])
    return json.loads(capsys.readouterr().out)["records"]


@pytest.mark.slow
def test_a_changed_run_that_is_killed_resumes_exactly_on_two_processes_and_every_step_can_be_traced(tmp_path, capsys):
    for number, count in enumerate([500, 60, 300, 100]):
        write_source(tmp_path, number, count, 2)
    first = write_config(tmp_path / "first.yaml", config_of(tmp_path, {0: 3, 1: 2, 3: 1}, 15))
    second = write_config(tmp_path / "second.yaml", config_of(tmp_path, {0: 3, 1: [[0, 2]], 2: 5}, 50))
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    succeed(["fit", f"--config={first}", f"--trainer.default_root_dir={unbroken}"])
    shutil.copytree(unbroken, run)
    early = traced(unbroken, 4, capsys)

    def command(folder):
        return ["fit", f"--config={second}", f"--trainer.default_root_dir={folder}", "--data.allow_mix_change=true"]

    assert "The mix changes after step 15: 2 file(s) added; 2 file(s) removed" in succeed(command(unbroken))
    assert -9 in launch(command(run), env={"KILL": "batch:27"}).codes
    assert "The mix changes" not in succeed(command(run), 2)
    check_same_weights(exported(run / "model"), exported(unbroken / "model"))
    assert metrics(run) == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in metrics(unbroken)]
    assert traced(run, 4, capsys) == early
    for step in (15, 16, 30, 50):
        logged = {
            name.split("/")[1] for name in metrics(run)[step - 1] if name.startswith("train/s") and "/loss" in name
        }
        records = traced(run, step, capsys)
        assert {Path(each["file"]).parent.name for each in records} == logged
        assert records == traced(unbroken, step, capsys)
