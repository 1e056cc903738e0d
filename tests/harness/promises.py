"""The checks of promises 2 and 3, for any task's config."""

import csv
import json
import signal

import pytest

from tests.harness.launch import launch, succeed, write_config
from tests.harness.tiny import check_same_weights, exported

# They describe the machine, and not the training.
MEASURED = {"train/tokens_per_second", "train/mfu", "train/peak_memory_gb"}


class Runs:
    """Runs of one config, each in a folder of its own, to compare with an unbroken run on one process."""

    def __init__(self, folder, config):
        self.folder = folder
        config["trainer"] = {**config["trainer"], "callbacks": [{"class_path": "tests.harness.faults.KillSwitch"}]}
        self.config = write_config(folder / "config.yaml", config)
        self.unbroken = folder / "unbroken"
        succeed(self.command(self.unbroken))

    def command(self, run, *overrides):
        return ["fit", f"--config={self.config}", f"--trainer.default_root_dir={run}", *overrides]

    def check_hardware(self, run, processes, workers):
        succeed(self.command(run, f"--data.num_workers={workers}"), processes)
        self.check_equal(run)

    def kill(self, run, where, processes, *overrides):
        outcome = launch(self.command(run, *overrides), processes, env={"KILL": where})
        assert -signal.SIGKILL in outcome.codes, outcome.output
        assert not (run / "model").exists()

    def check_kill_and_resume(self, run, where, before, after):
        self.kill(run, where, before)
        output = succeed(self.command(run), after)
        self.check_equal(run)
        return output

    def check_weights(self, run):
        check_same_weights(exported(run / "model"), exported(self.unbroken / "model"))

    def check_equal(self, run):
        """The weights, and all that the run folder says of the way there."""
        self.check_weights(run)
        ours, theirs = metrics(run), metrics(self.unbroken)
        assert [row["step"] for row in ours] == [row["step"] for row in theirs]
        for row, expected in zip(ours, theirs, strict=True):
            assert row == pytest.approx(expected, rel=1e-4, abs=1e-5)
        assert report(run) == report(self.unbroken)
        assert samples(run) == samples(self.unbroken)
        assert not list(run.rglob("*.partial"))


def metrics(run):
    with (run / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{name: float(value) for name, value in row.items() if value and name not in MEASURED} for row in rows]


def samples(run):
    """Of a language model. A recogniser's are of the clips that fell to the first rank."""
    lines = (run / "samples.jsonl").read_text().splitlines() if (run / "samples.jsonl").exists() else []
    return [line for line in lines if "audio" not in json.loads(line)]


def report(run):
    return json.loads((run / "data_report.json").read_text())
