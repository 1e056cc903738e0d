"""A report and a preview are plain values that also show as tables."""

import json
import pickle
from html.parser import HTMLParser

import pytest
import soundfile

import lightning_llm
from lightning_llm import (
    ASRDataModule,
    ASRModule,
    DPODataModule,
    PretrainDataModule,
    RunFolder,
    SFTDataModule,
    TaskDataModule,
    UserError,
)
from lightning_llm.demos.speech import speak
from tests.audio.clips import TINY
from tests.harness.promises import report
from tests.harness.tiny import trainer, write_jsonl

HOSTILE = "<script>alert('$a$')</script> & [bold]\x1b[2J"


class Page(HTMLParser):
    """What a browser would make of it: the text of each cell by row, the marked texts, and every tag."""

    def __init__(self, shown):
        super().__init__()
        self.rows, self.marked, self.tags, self._in_mark = [], [], set(), False
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._in_mark = tag == "mark"
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._in_mark = False

    def handle_data(self, text):
        self.rows[-1][-1] += text
        self.marked += [text] * self._in_mark


def test_a_report_shows_the_counts_of_each_split_and_stays_a_dict(tmp_path):
    train = write_jsonl(tmp_path / "web.jsonl", ["abc", "abc", "abcdefg", {"body": 1}])
    val = write_jsonl(tmp_path / "other.jsonl", ["a"])
    counts = PretrainDataModule(train, val=val, tokenizer="bytes", max_bad_fraction=0.5).report()
    rows = Page(counts).rows
    for row in (["web", "4", "2", "12", "100.0%", "1.00"], ["duplicate", "1"], ["other", "1", "1", "2"]):
        assert row in [each[: len(row)] for each in rows]
        assert row in [line.split()[: len(row)] for line in str(counts).splitlines()]
    assert rows[rows.index(["tokens up to", "records", ""]) + 1 :][:2] == [["4", "1", ""], ["8", "1", ""]]
    assert any("web.jsonl:4" in row[0] for row in rows)
    assert json.loads(json.dumps(counts)) == counts == pickle.loads(pickle.dumps(counts))


def test_data_is_never_markup(tmp_path):
    records = [{"prompt": HOSTILE, "completion": HOSTILE}, {HOSTILE: 1}]
    data = SFTDataModule(write_jsonl(tmp_path / "<img>.jsonl", records), tokenizer="bytes", max_bad_fraction=0.5)
    spelt = HOSTILE.replace("\x1b", "\\x1b")
    for shown in (data.report(), data.preview()):
        assert Page(shown).tags <= {"div", "table", "thead", "tbody", "tr", "th", "td", "span", "mark"}
        assert "\x1b" not in shown._repr_html_() + str(shown)
    assert Page(data.preview()).marked == ["trained", f"<answer>{spelt}</answer></s>"]
    assert Page(data.report()).rows[1][0] == "<img>"


def test_the_sides_of_a_pair_are_named(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "chosen": "yes", "rejected": "no"}])
    assert Page(DPODataModule(path, tokenizer="bytes").preview()).rows[1:] == [
        ["1 chosen", "<user>Q</s><assistant><answer>yes</answer></s>"],
        ["1 rejected", "<user>Q</s><assistant><answer>no</answer></s>"],
    ]


@pytest.mark.parametrize(
    ("task", "record", "marked"),
    [
        ("Pretrain", {"text": "hello"}, "ello</s>"),
        ("MLM", {"text": "hello" * 9}, "<mask>"),
        ("GRPO", {"question": "1+1", "answer": "2"}, None),
        ("ASR", {"audio_path": "a.wav", "transcription": "go"}, "go"),
    ],
)
def test_every_task_shows_what_it_trains_on(tmp_path, task, record, marked):
    soundfile.write(tmp_path / "a.wav", speak("go", 0), 16_000)
    own = {"mask_token": "<mask>"} if task == "MLM" else {}
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    data = getattr(lightning_llm, f"{task}DataModule")(path, tokenizer="bytes", **own)
    marks = Page(data.preview()).marked[1:]
    assert marked in marks if marked else marks == []
    assert Page(data.report()).rows[0][3] == ("frames" if task == "ASR" else "tokens")


def test_a_preview_of_batches_that_are_no_packed_rows_says_so(tmp_path):
    class Counts(TaskDataModule):
        def encode(self, record):
            return {"input_ids": [1, 2]}

        def collate(self, records):
            return {"count": len(records)}

    with pytest.raises(UserError, match="collate gives no input_ids"):
        Counts(write_jsonl(tmp_path / "a.jsonl", ["a"]), tokenizer="bytes").preview()


def test_looking_at_speech_first_does_not_change_what_is_trained(tmp_path):
    """Only the module knows that a clip is too short for its transcript."""
    soundfile.write(tmp_path / "a.wav", speak("go", 0), 16_000)
    records = [{"audio_path": "a.wav", "transcription": text} for text in ("go", "go on " * 5 + "stop")]
    data = ASRDataModule(write_jsonl(tmp_path / "a.jsonl", records))
    assert (data.report()["records_kept"], len(data.preview())) == (2, 2)
    trainer(tmp_path, max_steps=1, callbacks=[RunFolder()]).fit(ASRModule(model_config=TINY), data)
    assert report(tmp_path)["records_kept"] == 1
