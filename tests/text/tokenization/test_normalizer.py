import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm import PackedTextDataset
from lightning_llm.text.tokenization.normalizer import normalize
from tests.harness.tiny import ids_of, write_jsonl


@pytest.mark.parametrize(
    ("raw", "normal"),
    [
        ("Ａｚ０９", "Az09"),
        ("（你好），！？：", "（你好），！？："),
        ("ｶﾞｯﾂﾎﾟｰｽﾞ｡", "ガッツポーズ。"),
        ("カﾞ", "ガ"),
        ("e\u0301 \u1112\u1161\u11ab", "é 한"),
        ("①㍿ﬁ²…", "①㍿ﬁ²…"),
        ("\u3000a\u3000\t b\n", "a b"),
        ("a\x7f\ufeff\ufff0\ufffd\uffffb", "ab"),
    ],
)
def test_each_rule_holds(raw, normal):
    assert normalize(raw) == normal


@given(st.text() | st.text("ｶﾞﾟＡe\u0301\ufeff\u3000 "))
def test_normal_text_stays_as_it_is(text):
    assert normalize(normalize(text)) == normalize(text)


def test_pretraining_can_normalise_and_keeps_its_line_breaks(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["Ａ  b \n\nｃ"])
    for setting, expected in ((False, "Ａ  b \n\nｃ"), (True, "A b\n\nc")):
        (batch,) = PackedTextDataset(path, "bytes", normalize=setting)
        assert batch["input_ids"].tolist() == [ids_of(expected)]
