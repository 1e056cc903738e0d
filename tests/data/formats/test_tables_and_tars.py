import csv
import gzip
import io
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm.data.formats import Malformed
from lightning_llm.errors import UserError

ROWS = [{"path": "a.wav", "text": 'one, "two"; three'}, {"path": "b c.wav", "text": "四\nfünf"}]
WANTED = {"columns": ("path", "text", "offset")}


def written(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("options", [WANTED, {}])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("above", ["", "My clips\r\n\r\n", "My clips{0}\r\n{0}\r\n", "sep={0}\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_gives_its_rows_however_it_was_saved(values, delimiter, above, encoding, options):
    text = above.format(delimiter) + written(ROWS * 3, delimiter=delimiter) + delimiter + "\r\n"
    assert values("clips.csv", text.encode(encoding), **options) == ROWS * 3


CELLS = st.text(',;"\n a5', max_size=6).map("x{}".format)


@given(st.lists(st.fixed_dictionaries({"path": CELLS, "text": CELLS}), min_size=1), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back_in_any_number_of_shards(reader_of, sharded, rows, delimiter):
    reader = reader_of("a.csv", written(rows, delimiter=delimiter).encode(), **WANTED)
    assert [value for _, value in sharded(reader, 3)] == rows


def test_a_row_of_several_lines_may_end_in_an_empty_cell(values):
    assert values("a.csv", written(ROWS, lineterminator=",\n").replace("text,", "text").encode(), **WANTED) == ROWS


def test_quotes_in_an_unquoted_tsv_are_text(values):
    texts = ['"Hello, he said.', "plain", 'and then bye"', '"Yes" is all', 'a 5" nail']
    data = "path\ttext\n" + "".join(f"a\t{text}\n" for text in texts)
    assert [row["text"] for row in values("a.tsv", data.encode(), **WANTED)] == texts


def test_a_bad_row_is_named_and_spoils_no_other(reader_of):
    data = b'path,text\na,one\nb,two,three\nc\nd,"open\ne,four\npath,text\nf,"fi,ve"\ng,\xff\nh,six,,\n'
    records = reader_of("a.csv", data, **WANTED).records()
    assert {at: value.reason if isinstance(value, Malformed) else value["text"] for _, at, value in records} == {
        2: "one",
        3: "wrong number of cells",
        4: "wrong number of cells",
        5: "broken quotes",
        6: "four",
        8: "fi,ve",
        9: "invalid UTF-8",
        10: "six",
    }


def test_a_quote_that_never_closes_is_refused_at_the_size_limit(values):
    with pytest.raises(UserError, match="max_record_size"):
        values("a.csv", b'path,text\na,"open\n' + b"b,c\n" * 1000, max_record_size=1000)


def tar_of(members, form=tarfile.PAX_FORMAT):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=form) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname = tarfile.SYMTYPE, content
            else:
                info.size = len(content)
            tar.addfile(info, None if isinstance(content, str) else io.BytesIO(content))
    return data.getvalue()


LONG = "söng/" + "x" * 150
MEMBERS = {
    "README.md": b"About these clips",
    "v1.0/a.FLAC": b"\1" * 700,
    "v1.0/._a.txt": b"Finder's notes",
    "v1.0/a.txt": "grün".encode(),
    f"{LONG}.json": b'{"text": "two", "speaker": 7}',
    f"{LONG}.wav": b"",
    "c.json": b"{broken",
}


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize(("name", "store"), [("a.tar", bytes), ("a.tar.gz", gzip.compress), ("a.tgz", gzip.compress)])
def test_members_of_one_name_are_one_record(reader_of, sharded, form, name, store):
    first, second, third = sharded(reader_of(name, store(tar_of(MEMBERS, form))), 5)
    assert first == (1, {"__key__": "v1.0/a", "flac": b"\1" * 700, "text": "grün"})
    assert second == (2, {"__key__": LONG, "wav": b"", "text": "two", "speaker": 7})
    assert third[1].reason == "broken JSON"


def test_a_tar_can_neither_write_a_file_nor_read_one_through_a_link(values, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    members = {f"{tmp_path}/out.txt": b"one", "../up.txt": b"two", "link.txt": str(tmp_path / "private.txt")}
    assert [record["text"] for record in values("a.tar", tar_of(members))] == ["one", "two"]
    assert [path.name for path in tmp_path.iterdir()] == ["private.txt"]


@pytest.mark.parametrize("size", [0, 100, 512, 1000, 1536, 2100])
def test_a_cut_tar_is_refused_even_between_members(values, size):
    with pytest.raises(UserError, match=r"a\.tar is a cut or corrupt tar file"):
        values("a.tar", tar_of({"a.wav": b"\1" * 700, "b.wav": b"\2" * 700})[:size])


def test_a_member_past_the_size_limit_is_refused_before_it_is_read(values):
    header = tarfile.TarInfo("a.wav")
    header.size = 7 * 10**9
    with pytest.raises(UserError, match="max_record_size"):
        values("a.tar", header.tobuf())


@given(st.sampled_from(["a.tar", "a.csv"]), st.integers(0, 5000), st.binary(max_size=12))
def test_damage_gives_records_or_our_own_error(values, name, at, damage):
    data = tar_of(MEMBERS) if name == "a.tar" else written(ROWS).encode()
    at %= len(data)
    try:
        outcome = values(name, data[:at] + damage + data[at + len(damage) :])
    except UserError as error:
        outcome = str(error)
    assert (
        outcome.startswith(name) if isinstance(outcome, str) else all(isinstance(r, dict | Malformed) for r in outcome)
    )


@pytest.mark.parametrize(("saved_as", "encoding"), [("utf-8-sig", None), ("utf-16", None), ("gb18030", "gb18030")])
def test_the_text_in_a_tar_is_read_by_the_rules_for_files(values, saved_as, encoding):
    members = {"a.txt": "今天\r\n天气", "a.json": '{"speaker": "甲", "score": NaN}', "b.json": "[" * 101 + "]" * 101}
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode(saved_as))
            tar.addfile(member, io.BytesIO(text.encode(saved_as)))
    first, second = values("a.tar", data.getvalue(), encoding=encoding)
    assert (first["text"], first["speaker"], second.reason) == ("今天\n天气", "甲", "JSON nested too deeply")
