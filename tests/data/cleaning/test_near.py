"""`dedup: near`, against planted copies and the exact Jaccard similarity."""

import json
import random
import shutil
import unicodedata

import numpy as np
import pytest
import xxhash
from torch.utils.data import DataLoader

from lightning_llm import MLMDataModule, PackedTextDataset, SFTDataModule, UserError
from lightning_llm.cli import main
from lightning_llm.data.cleaning import index, words
from lightning_llm.data.cleaning.minhash import Matcher, signatures_of, similarity
from lightning_llm.data.cleaning.words import Words
from lightning_llm.data.planning.cursor import WindowStart
from lightning_llm.text.documents import DocumentEncoder
from tests.data.cleaning.texts import changed, data_of, made_up, runs_in, texts_of, trained
from tests.harness.launch import write_config
from tests.harness.promises import Runs, report
from tests.harness.tiny import LLAMA, SGD, write_jsonl


def signed(*texts):
    return signatures_of(Words.of(texts))


def planted(folder, count=60, script="latin"):
    """Four files in which every third text also has a changed copy. Gives the texts, and the copies by their text."""
    texts = made_up(count, script=script)
    copies = {text: changed(text, number) for number, text in enumerate(texts[::3])}
    random.Random(0).shuffle(everything := [*texts, *copies.values()])
    for number in range(4):
        write_jsonl(folder / f"{number}.jsonl", everything[number::4])
    return texts, copies


def check_one_of_each(found, texts, copies):
    originals = {copy: text for text, copy in copies.items()}
    assert sorted(originals.get(text, text) for text in found) == sorted(texts)


@pytest.mark.parametrize("script", ["latin", "chinese"])
def test_the_estimate_is_the_jaccard_similarity_of_the_runs_of_five_words(script):
    texts = made_up(60, script=script, words=500)
    others = [changed(text, number, number / 200) for number, text in enumerate(texts)]
    sets = [(runs_in(text, 5), runs_in(other, 5)) for text, other in zip(texts, others, strict=True)]
    errors = similarity(signed(*texts), signed(*others)) - [len(a & b) / len(a | b) for a, b in sets]
    assert abs(errors.mean()) < 0.02
    assert errors.std() < 0.05


def test_case_accents_width_punctuation_and_spacing_make_no_difference():
    text = "Élan vital, said the naïve Straße: 共有5个 cafés in İzmir がっこう ПРИВЕТ and twelve more words here"
    variants = [
        unicodedata.normalize("NFD", text),
        text.replace(" ", " \n\t").replace("共有5个", "共 有 ５ 个").replace("vital", "VI\xadTAL"),
        text.lower().replace(",", " —").replace("é", "e").replace("twelve", "ｔｗｅｌｖｅ") + "\ufdd2\0…",
    ]
    assert (signed(*variants) == signed(text)).all()
    assert (signed(text.replace("said", "dais")) != signed(text)).any()


def test_a_signature_does_not_depend_on_its_neighbours_or_on_the_block_size(monkeypatch):
    texts = [*made_up(3, script="thai"), "", "few words", *made_up(3, script="chinese"), "é\u0301 " * 20]
    alone = np.concatenate([signed(text) for text in texts])
    monkeypatch.setattr(words, "_BLOCK", 7)
    assert (signed(*texts) == alone).all()
    assert alone.any(axis=1).tolist() == [True] * 3 + [False] * 2 + [True] * 4


def test_signatures_are_those_that_stored_runs_hold():
    texts = [text for script in ("latin", "chinese", "thai") for text in made_up(2, script=script)]
    assert xxhash.xxh3_64_hexdigest(signed(*texts).tobytes()) == "4079832d2c70f448"


@pytest.mark.parametrize("threshold", [0.5, 0.6, 0.8, 0.95])
def test_pairs_well_above_the_threshold_are_matched_and_those_well_below_are_not(threshold):
    texts = made_up(200, words=300)
    others = [changed(text, number, number / 1500) if number > 5 else text for number, text in enumerate(texts)]
    sets = [(runs_in(text, 5), runs_in(other, 5)) for text, other in zip(texts, others, strict=True)]
    exact = np.array([len(a & b) / len(a | b) for a, b in sets])
    partners = Matcher(threshold).between(signed(*others), signed(*texts)).partner
    above = np.flatnonzero(exact >= min(threshold + 0.13, 1))
    assert (partners[above] == above).all()
    assert (partners[exact < threshold - 0.13] == -1).all()


@pytest.mark.parametrize(
    ("script", "window_size"), [("latin", "20kB"), ("cyrillic", "512MB"), ("chinese", "20kB"), ("thai", "512MB")]
)
def test_one_of_each_text_trains_in_any_script_and_across_windows(tmp_path, script, window_size):
    texts, copies = planted(tmp_path, script=script)
    data = data_of(tmp_path, dedup="near", window_size=window_size)
    first, second = (texts_of(data.train_dataloader()) for _ in range(2))
    check_one_of_each(first, texts, copies)
    assert sorted(first) == sorted(second)
    assert first != second


def test_a_mix_drops_copies_across_its_sources(tmp_path):
    texts, copies = planted(tmp_path)
    sources = [{"path": str(path), "weight": 1} for path in sorted(tmp_path.glob("*.jsonl"))]
    check_one_of_each(set(trained(sources, dedup="near", window_size="12kB")), texts, copies)


def test_the_result_does_not_depend_on_how_the_index_is_merged_or_on_losing_it(tmp_path, monkeypatch):
    planted(tmp_path, 60)
    expected = trained(tmp_path, dedup="near", window_size="8kB")
    monkeypatch.setattr(index, "_BLOCK", 50)
    monkeypatch.setattr(index, "_SORTED_IN_MEMORY", 30)
    data = data_of(tmp_path, dedup="near", window_size="8kB")
    assert texts_of(data.train_dataloader()) == expected
    corpus = data.data_pipeline.stream().corpus
    assert len(list(corpus.state_folder.glob("near-*.run"))) < 15 < len(corpus.shards) / 4

    digests, start = [opened.window.digest for opened in corpus.epoch()], WindowStart()
    shutil.rmtree(corpus.state_folder)
    for number, digest in enumerate(digests):
        for path in sorted(corpus.state_folder.glob("*.run"))[number % 3 :: 3]:
            path.write_bytes(path.read_bytes()[:-20])
        opened = corpus.open(start)
        assert opened.window.digest == digest
        start = opened.following


@pytest.mark.parametrize("options", [{}, {"window_size": "30kB"}, {"window_size": "30kB", "shuffle": False}])
def test_near_copies_of_held_out_records_leave_training(tmp_path, options):
    texts, copies = planted(tmp_path, 90)
    data = data_of(tmp_path, dedup="near", val_size=20, **options)
    held_out = texts_of(data.val_dataloader())
    assert len(held_out) == 20
    check_one_of_each(texts_of(data.train_dataloader()) + held_out, texts, copies)
    assert data.report()["dropped"]["near copy of a held-out record"] > 0


def test_conversations_are_compared_without_their_system_prompt():
    system = {"role": "system", "content": made_up(1, seed=5, words=400)[0]}
    answers = made_up(10, words=100)
    turns = ([{"role": "user", "content": "Why?"}, {"role": "assistant", "content": each}] for each in answers)
    records = [{"messages": [system, *own], "id": "x " * 500} for own in turns]
    records.append({"instruction": "Why?", "output": changed(answers[0])})
    found = SFTDataModule(records, tokenizer="bytes", max_length=4096, dedup="near").report()
    assert found["dropped"] == {"near duplicate": 1}
    assert found["near_copies"][0]["like"]["place"].endswith(":1")


def test_masked_lm_and_records_of_ids_are_compared_by_their_text(tmp_path):
    texts, copies = planted(tmp_path)
    masked = MLMDataModule(tmp_path, tokenizer="bytes", mask_token="<mask>", dedup="near")
    assert masked.report()["dropped"] == {"near duplicate": len(copies)}
    ids = [{"input_ids": [*text.encode(), 256]} for text in (*texts, *copies.values())]
    assert sorted(trained(ids, dedup="near")) == sorted(texts)


def test_inspect_shows_pairs_with_their_places_and_texts(tmp_path, capsys):
    first, second = made_up(2, words=60)
    path = write_jsonl(tmp_path / "a.jsonl", [first, second, "[red]" + changed(first), first])
    options = {"train": str(path), "tokenizer": "bytes", "dedup": "near"}
    config = {"data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": options}}
    main(["inspect", f"--config={write_config(tmp_path / 'c.yaml', config)}", "--json"])
    found = json.loads(capsys.readouterr().out)
    (pair,) = found["near_copies"]
    assert found["dropped"] == {"duplicate": 1, "near duplicate": 1}
    assert pair["dropped"] == {"place": f"{path}:3", "text": f"[red]{changed(first)}</s>"}
    assert pair["like"] == {"place": f"{path}:1", "text": f"{first}</s>"}
    assert found["examples"]["near duplicate"] == [f"{path}:3: near duplicate: {pair['similarity']:.0%} like {path}:1"]
    main(["inspect", f"--config={tmp_path / 'c.yaml'}", "--samples=0"])
    assert "[red]Posted" in capsys.readouterr().out


def test_forked_workers_find_the_same_copies_after_their_parent_has_signed(tmp_path):
    texts, copies = planted(tmp_path, 600)
    signed(*texts)
    dataset = PackedTextDataset(tmp_path, "bytes", max_length=4096, dedup="near")
    loader = DataLoader(dataset, batch_size=None, num_workers=1, timeout=30, multiprocessing_context="fork")
    check_one_of_each(texts_of(loader), texts, copies)


def test_wrong_settings_are_refused_by_name():
    with pytest.raises(UserError, match="true, false or near"):
        data_of("a", dedup="fuzzy")
    with pytest.raises(UserError, match=r"dedup_threshold is 0\.2"):
        data_of("a", dedup_threshold=0.2)


def test_records_that_name_images_or_audio_are_refused(monkeypatch):
    monkeypatch.setattr(DocumentEncoder, "locate", lambda _, value, folder, source: (value, ()), raising=False)
    with pytest.raises(UserError, match="compares text alone"):
        data_of(["a"], dedup="near").report()


@pytest.mark.slow
def test_a_killed_run_resumes_on_two_processes_to_the_same_weights(tmp_path):
    _, copies = planted(tmp_path / "in", 45)
    data = {"train": str(tmp_path / "in"), "dedup": "near", "window_size": "8kB", "val_size": 3, "batches_per_step": 2}
    config = {
        "model": {"class_path": "lightning_llm.PretrainModule", "init_args": {"model_config": LLAMA, "optimizer": SGD}},
        "data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": data | {"batch_tokens": 1024}},
        "trainer": {"max_epochs": 1},
        "save_every": 2,
    }
    runs = Runs(tmp_path, config)
    runs.check_kill_and_resume(tmp_path / "run", "batch:5", 1, 2)
    assert sum(count for reason, count in report(runs.unbroken)["dropped"].items() if "near" in reason) == len(copies)


@pytest.mark.acceptance
@pytest.mark.parametrize("language", ["en", "zh"])
def test_planted_copies_of_real_text_are_dropped_and_distinct_texts_stay(real_data, tmp_path, language):
    """Whole documents, and those of their paragraphs that have 60 words or more."""
    if language == "en":
        lines = (line for path in sorted(real_data.glob("text/en/*")) for line in path.read_bytes().splitlines())
        documents = [json.loads(line)["text"] for line in lines]
    else:
        documents = [path.read_text(encoding="utf-8") for path in sorted(real_data.glob("text/zh/*"))]
    paragraphs = [line for text in documents for line in text.splitlines() if len(runs_in(line, 5)) >= 56][:3000]
    for name, given in ("documents", documents), ("paragraphs", paragraphs):
        texts = list(dict.fromkeys(given))
        copies = [changed(text, number) for number, text in enumerate(texts)]
        write_jsonl(tmp_path / name / "0.jsonl", texts)
        write_jsonl(tmp_path / name / "1.jsonl", copies)
        options = {"dedup": "near", "shuffle": False, "window_size": "1MB", "max_length": 200_000}
        kept = set(trained(tmp_path / name, **options))
        dropped, lost = len(set(copies) - kept) / len(texts), len(set(texts) - kept) / len(texts)
        print(f"{language}, {len(texts)} {name}: {dropped:.2%} of the copies dropped, {lost:.2%} of the texts")
        assert dropped >= 0.95
        assert lost < 0.005
