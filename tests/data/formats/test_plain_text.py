import gzip
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm.errors import UserError

texts = st.lists(st.sampled_from(["\n", "\n", "\r\n", "\r", " ", "word", "中\u2028文"]), max_size=25).map("".join)
forms = st.sampled_from(
    [str.encode, lambda text: text.encode("utf-8-sig"), lambda text: gzip.compress(text.encode("utf-16"))]
)
cuts = {"count": st.integers(1, 12), "chunk": st.integers(4, 20)}


@given(text=texts, form=forms, **cuts)
def test_lines_keep_their_numbers_in_any_shards(reader_of, sharded, text, form, count, chunk):
    expected = [(number, line) for number, line in enumerate(re.split("\r\n|\r|\n", text), 1) if line.strip()]
    assert sharded(reader_of("a.txt", form(text), sample_by="line"), count, chunk) == expected


@given(text=texts, form=forms, **cuts)
def test_paragraphs_are_whole_in_any_shards(reader_of, sharded, text, form, count, chunk):
    clean = re.sub("\r\n?", "\n", text)
    paragraphs = re.finditer(r"^.*\S.*(\n.*\S.*)*", clean.replace("\u2028", "~"), re.MULTILINE)
    expected = [(1 + clean.count("\n", 0, found.start()), clean[found.start() : found.end()]) for found in paragraphs]
    assert sharded(reader_of("a.txt", form(text), sample_by="paragraph"), count, chunk) == expected


@given(lines=st.lists(st.sampled_from(["word\n", "中文\r\n", "a b\r"]), min_size=1), form=forms, **cuts)
def test_a_document_is_cut_only_for_shards_and_at_line_ends(reader_of, sharded, lines, form, count, chunk):
    parts = [text for _, text in sharded(reader_of("a.md", form("".join(lines))), count, chunk)]
    assert "".join(parts) == "".join(line.rstrip() + "\n" for line in lines)
    assert len(parts) <= count
    assert all(part.endswith("\n") for part in parts)


@pytest.mark.parametrize("sample_by", ["document", "paragraph", "line"])
def test_text_in_another_encoding_is_never_garbled(values, sample_by):
    data, end = "吾輩は猫である。".encode("shift_jis"), "\n" * (sample_by == "document")
    assert values("a.txt", data, sample_by=sample_by, encoding="shift_jis") == ["吾輩は猫である。" + end]
    for encoding in (None, "euc_jp"):
        with pytest.raises(UserError, match="Set encoding on the source"):
            values("a.txt", data, sample_by=sample_by, encoding=encoding)


def test_one_damaged_line_spoils_only_its_record(values):
    data = b"one\ntw\xff\nthree\n"
    first, damaged, last = values("a.txt", data, sample_by="line")
    assert (first, damaged.reason, last) == ("one", "invalid UTF-8", "three")
    with pytest.raises(UserError, match="encoding"):
        values("a.txt", data)


@pytest.mark.parametrize("encoding", ["utf-9", "zlib"])
def test_an_unknown_encoding_is_named(values, encoding):
    with pytest.raises(UserError, match=encoding):
        values("a.txt", b"a", encoding=encoding)


@pytest.mark.parametrize("data", [b"a\n\nb\n", b"a\n\nb", b"\r\n\r\na\r\n\r\nb\r\n\r\n"])
def test_a_document_is_the_same_with_any_line_ends_around_it(values, data):
    assert values("a.txt", data) == ["a\n\nb\n"]


@pytest.mark.parametrize("saved_as", ["gb18030", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_beats_the_encoding_of_the_source(values, saved_as):
    assert values("a.txt", "今天天气很好\n".encode(saved_as), encoding="gb18030") == ["今天天气很好\n"]


def test_a_short_text_that_happens_to_be_valid_utf8_keeps_its_encoding(values):
    assert "陆茅\n".encode("gb18030").decode() != "陆茅\n"
    assert values("a.txt", "陆茅\n".encode("gb18030"), encoding="gb18030") == ["陆茅\n"]


@pytest.mark.parametrize("encoding", ["utf-32", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["plain\n", "今天天气很好\n"])
def test_utf32_needs_the_option_and_is_never_read_as_utf16(values, encoding, text):
    assert values("a.txt", text.encode(encoding), encoding=encoding) == [text]
    with pytest.raises(UserError, match=r"Set encoding on the source.*utf-32"):
        values("a.txt", text.encode(encoding))
