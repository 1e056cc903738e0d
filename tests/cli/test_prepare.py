import re

import pytest
import yaml

from lightning_llm.cli import main
from lightning_llm.data.cache import folder
from lightning_llm.text.documents import DocumentEncoder
from tests.harness.remote import disk_use
from tests.harness.tiny import LLAMA, documents, write_jsonl


@pytest.fixture
def config(server, tmp_path):
    for number in range(6):
        write_jsonl(tmp_path / "in" / f"{number}.jsonl", documents(200, number))
    server.publish(tmp_path / "in")
    data = {
        "train": server.urls()[:5],
        "val": server.urls()[5],
        "window_size": "40kB",
        "cache_dir": str(tmp_path / "c"),
    }
    config = {
        "model": {"class_path": "lightning_llm.PretrainModule", "init_args": {"model_config": LLAMA}},
        "data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": data | {"max_length": 64}},
        "trainer": {"max_epochs": 1, "default_root_dir": str(tmp_path / "run"), "accelerator": "cpu"},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return f"--config={tmp_path / 'config.yaml'}"


def test_a_slurm_array_divides_the_work_and_the_cache_then_trains_offline(server, config, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_MIN", "1")
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "3")
    fetched = []
    for task in "123":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        main(["prepare", config, "--processes=2"])
        fetched.append(len(server.downloads))
    assert fetched == [3, 5, 6]
    assert server.downloads == dict.fromkeys(server.files, 1)
    server.is_down = True
    monkeypatch.setattr(DocumentEncoder, "encode", lambda *_: pytest.fail("the cache was not used"))
    main(["fit", config])
    assert (tmp_path / "run" / "model" / "model.safetensors").exists()


@pytest.mark.parametrize(("files", "each_reads"), [(20, 10), (2, 2)])
def test_the_parts_take_whole_local_files_unless_those_are_few(
    config, tmp_path, monkeypatch, capsys, files, each_reads
):
    for number in range(files):
        write_jsonl(tmp_path / "local" / f"{number}.jsonl", documents(1600 // files, number))
    read, digest_of, kept = [], folder._file_digest, 0
    monkeypatch.setattr(folder, "_file_digest", lambda file: read.append(file.name) or digest_of(file))
    for part in range(2):
        options = [f"--data.train={tmp_path / 'local'}", "--data.val=null", f"--data.cache_dir={tmp_path / str(part)}"]
        main(["prepare", config, *options, "--processes=1", "--parts=2", f"--part={part}"])
        kept += int(re.search(r"([\d,]+) records", capsys.readouterr().out)[1].replace(",", ""))
        assert len(read) == (part + 1) * each_reads
    assert kept == 1600


def test_a_task_of_an_array_with_gaps_leaves_nothing_unprepared(server, config, monkeypatch):
    for name, value in {"ID": "6", "MIN": "2", "MAX": "6", "COUNT": "3"}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", value)
    main(["prepare", config, "--processes=1"])
    assert server.downloads == dict.fromkeys(server.files, 1)


def test_it_stops_when_the_cache_is_full_and_keeps_what_comes_first(config, tmp_path, capsys):
    main(["prepare", config, "--processes=1", "--data.cache_limit=80kB"])
    assert "The cache is full" in capsys.readouterr().out
    assert 40_000 < disk_use(tmp_path / "c") <= 80_000


def test_a_part_out_of_range_is_refused(config, capsys):
    with pytest.raises(SystemExit):
        main(["prepare", config, "--parts=2", "--part=2"])
    assert "must be 0 to 1" in capsys.readouterr().err
