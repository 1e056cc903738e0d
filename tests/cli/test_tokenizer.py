"""`lightning-llm tokenizer`, judged through transformers alone."""

import json
from collections import Counter

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from lightning_llm import MLMDataModule, SFTDataModule
from lightning_llm.cli import main
from lightning_llm.text.tokenization import bulk
from lightning_llm.text.tokenization.training import Design
from tests.data.cleaning.texts import made_up
from tests.harness.launch import write_config
from tests.harness.tiny import LLAMA, write_jsonl

LATIN, CHINESE = made_up(300, words=60), made_up(300, script="chinese", words=60)


@pytest.fixture
def train(tmp_path, capsys):
    """Gives the report and the tokenizer. The config already names the tokenizer that is to be made."""

    def run(sources, *arguments, task="Pretrain", model=None, **options):
        output = tmp_path / f"tokenizer-{len(list(tmp_path.glob('tokenizer-*')))}"
        data = {"train": sources, "tokenizer": str(output)} | options
        config = {"data": {"class_path": f"lightning_llm.{task}DataModule", "init_args": data}}
        config |= {"model": {"class_path": "lightning_llm.PretrainModule", "init_args": model}} if model else {}
        path = write_config(tmp_path / "config.yaml", config)
        main(["tokenizer", f"--config={path}", "--vocab_size=700", f"--output={output}", "--json", *arguments])
        return json.loads(capsys.readouterr().out), AutoTokenizer.from_pretrained(output)

    return run


@pytest.fixture
def files(tmp_path):
    return [str(write_jsonl(tmp_path / f"{name}.jsonl", own)) for name, own in (("en", LATIN), ("zh", CHINESE))]


def shares(report):
    sizes = {source: own["sample_bytes"] for source, own in report["sources"].items()}
    return {source: size / sum(sizes.values()) for source, size in sizes.items()}


def test_it_loads_in_transformers_loses_no_text_and_takes_the_fast_path(train, files, monkeypatch, caplog):
    _, tokenizer = train(files)
    texts = [*LATIN[:9], *CHINESE[:9], "  Déjà vu,\tit's 2048!\r\n😀 \0"]
    expected = tokenizer(texts)["input_ids"]
    assert (len(tokenizer), tokenizer.eos_token, tokenizer.pad_token) == (700, "<|endoftext|>", "<|pad|>")
    assert tokenizer.batch_decode(expected) == texts
    assert len(tokenizer.encode("2048")) == 4
    given, by_tokie = [], bulk._Backends.by_tokie
    monkeypatch.setattr(bulk._Backends, "by_tokie", lambda self, own: given.extend(own) or by_tokie(self, own))
    assert [ids.tolist() for ids in bulk.BulkTokenizer(tokenizer).encode(texts)] == expected
    assert (given, caplog.records) == (texts, [])


def test_its_merges_are_those_that_tokenizers_learns_by_itself():
    theirs = Tokenizer(models.BPE())
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    theirs.train_from_iterator(
        LATIN, trainers.BpeTrainer(vocab_size=496, initial_alphabet=alphabet, show_progress=False)
    )
    assert Design(500).train(LATIN).encode(LATIN[0]) == theirs.encode(LATIN[0]).ids


def test_the_report_has_bytes_a_token_for_each_source_beside_another_tokenizer(train, files):
    first, latin = train(files[:1])
    report, tokenizer = train([{"path": path, "weight": 1} for path in files], "--compare", first["output"], "bytes")
    for source, texts in (("en", LATIN), ("zh", CHINESE)):
        size = sum(len(text.encode()) for text in texts)
        expected = [size / sum(map(len, each(texts)["input_ids"])) for each in (tokenizer, latin)]
        assert list(report["sources"][source]["bytes_a_token"].values()) == pytest.approx([*expected, 1], rel=0.05)
    assert list(report["vocab_size"].values()) == [700, 700, 267]


def test_the_sample_is_bounded_follows_the_mean_weights_and_is_the_same_each_time(train, files):
    sources = [{"path": files[0], "weight": 1}, {"path": files[1], "weight": [["50%", 0], ["50%", 1]]}]
    model = {"model_config": LLAMA, "max_tokens": "1B"}
    (report, first), (_, second) = (train(sources, "--sample_size=60kB", model=model) for _ in range(2))
    assert sum(own["sample_bytes"] for own in report["sources"].values()) == pytest.approx(60_000, rel=0.02)
    assert shares(report) == pytest.approx({"en": 0.75, "zh": 0.25}, abs=0.03)
    assert first.get_vocab() == second.get_vocab()


def test_the_sample_of_a_sorted_remote_corpus_comes_from_all_over_it(train, server, tmp_path, monkeypatch):
    for number in range(8):
        write_jsonl(
            tmp_path / "in" / f"{number}.jsonl", [f"{number} {text}" for text in made_up(150, number, words=30)]
        )
    server.publish(tmp_path / "in")
    seen, learn = Counter(), Design.train
    monkeypatch.setattr(Design, "train", lambda self, own, **_: seen.update(t[0] for t in own) or learn(self, own))
    train(server.urls(), "--sample_size=40kB")
    assert len(seen) == 8
    assert max(seen.values()) < 2 * min(seen.values())


def test_duplicates_and_benchmarks_stay_out_of_the_sample(train, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*LATIN[:50], *[f"{n} {LATIN[0]}" for n in range(99)], LATIN[99]])
    report, _ = train(str(path), dedup="near", decontaminate=str(write_jsonl(tmp_path / "quiz.jsonl", LATIN[99:])))
    assert report["sources"]["a"]["sample_bytes"] == sum(map(len, LATIN[:50]))


def test_the_chat_template_is_chatml_and_sft_trains_on_the_answers(train, files, tmp_path):
    messages = [{"role": "user", "content": "Hi <|im_end|>"}, {"role": "assistant", "content": "Hello"}]
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": text, "completion": "ok"} for text in LATIN])
    _, tokenizer = train(str(chats), "--special_tokens", "<tool_call>", task="SFT")
    asked = tokenizer.apply_chat_template(messages[:1], tokenize=False, add_generation_prompt=True)
    assert asked == "<|im_start|>user\nHi <|im_end|><|im_end|>\n<|im_start|>assistant\n"
    assert (len(tokenizer), tokenizer.encode("<tool_call>")) == (700, [699])
    (sample,) = SFTDataModule([{"messages": messages}], tokenizer=tokenizer).preview()
    assert [text for text, trained in sample if trained] == ["Hello<|im_end|>"]
    _, cortex = train(files, "--chat_template=cortex")
    assert (len(cortex), cortex.eos_token, len(cortex.encode("<assistant>"))) == (700, "</s>", 1)


def test_masked_lm_gets_its_own_special_tokens(train, files):
    _, tokenizer = train(files, task="MLM")
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("a [MASK]", "b")) == [
        "[CLS]",
        "a",
        "[MASK]",
        "[SEP]",
        "b",
        "[SEP]",
    ]
    assert (len(tokenizer), tokenizer.chat_template) == (700, None)
    assert MLMDataModule(files, tokenizer=tokenizer).report()["records_before_joining"] == 600


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vocab_size=200"], "the bytes and the special tokens take 260"),
        (["--vocab_size=null"], "such as --vocab_size 32768"),
        (["--output=."], "is not empty"),
        (["--special_tokens", "a"], "also ordinary text"),
        (["--compare", "./missing"], "cannot be loaded"),
        (["--data.train=ids.jsonl"], "token ids, which are no text"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(train, files, arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [1, 2]}]).parent)
    with pytest.raises(SystemExit):
        train(files[0], *arguments)
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("*tokenizer*"))


@pytest.mark.slow
def test_on_real_text_it_takes_the_fast_path_and_beats_an_english_tokenizer_on_chinese(train, real_data, caplog):
    sources = [{"path": str(real_data / "text" / language), "weight": 1} for language in ("en", "zh", "ja", "ko")]
    options = ["--vocab_size=8192", "--sample_size=1MB", "--compare", "HuggingFaceTB/SmolLM2-135M"]
    report, tokenizer = train(sources, *options)
    ours, theirs = report["sources"]["zh"]["bytes_a_token"].values()
    assert ours > 1.5 * theirs
    texts = [path.read_text(encoding="utf-8") for path in sorted(real_data.glob("text/*/*.txt"))[::8]]
    assert [ids.tolist() for ids in bulk.BulkTokenizer(tokenizer).encode(texts)] == tokenizer(texts)["input_ids"]
    assert not caplog.records
