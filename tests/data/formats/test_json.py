import gzip
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm.data.formats import Malformed, lines
from lightning_llm.errors import UserError

OBJECTS = [{"text": f"第{number}条 a\u2028b\x85c ]\n[", "tags": [{"n": number}]} for number in range(5)]
CONVERSATIONS = [[{"role": "user", "content": "中文"}, {"role": "assistant", "content": f"{n}"}] for n in range(5)]


def dumps(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


LAYOUTS = {
    "lines": lambda records: "".join(dumps(record) + "\n" for record in records),
    "blank lines": lambda records: "\n \n" + "\n\n".join(map(dumps, records)),
    "array": dumps,
    "pretty array": lambda records: dumps(records, indent=2),
    "unindented array": lambda records: dumps(records, indent=0),
    "array by line": lambda records: "[\n" + ",\n".join(map(dumps, records)) + "\n]\n",
    "tight array by line": lambda records: "[" + ",\n".join(map(dumps, records)) + "]",
    "pretty values": lambda records: "\n".join(dumps(record, indent=2) for record in records),
}
BROKEN = {
    b'{"text": "cut her': "broken JSON",
    b'{"text": ': "broken JSON",
    b'{"text": "\\ud83d"}': "lone surrogate",
    b"{'text': 'a'}": "single quotes",
    b'{"text": "caf\xe9"}': "invalid UTF-8",
    b'{"text": ' + b"[" * 20_000 + b"]" * 20_000 + b"}": "JSON nested too deeply",
}
leaves = st.none() | st.integers(-(10**9), 10**9) | st.text('a中"\\[]{},\n ', max_size=30)
trees = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3), max_leaves=4)
record_lists = st.lists(st.dictionaries(st.sampled_from(["a", "b]"]), trees, min_size=1), min_size=1, max_size=6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("records", [OBJECTS, CONVERSATIONS], ids=["objects", "conversations"])
def test_every_way_of_saving_gives_the_clean_records(values, layout, records):
    for newline in ("\n", "\r\n", "\r"):
        text = LAYOUTS[layout](records).replace("\n", newline)
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            assert values("a.json", text.encode(encoding)) == values("A.JSONL", text.encode(encoding)) == records


@given(
    records=record_lists,
    layout=st.sampled_from(list(LAYOUTS)),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    compress=st.sampled_from([bytes, gzip.compress]),
    count=st.integers(1, 9),
    chunk=st.integers(4, 40),
)
def test_shards_hold_each_record_once(reader_of, sharded, records, layout, newline, encoding, compress, count, chunk):
    reader = reader_of("a.json", compress(LAYOUTS[layout](records).replace("\n", newline).encode(encoding)))
    with mock.patch("lightning_llm.data.formats.json_files._SAMPLED_CHUNKS", 1000):
        found = sharded(reader, count, chunk)
    assert found == sharded(reader, 1)
    assert [value for _, value in found] == records


@pytest.mark.parametrize(
    ("layout", "positions"),
    [("blank lines", [3, 5, 7]), ("pretty array", [2, 5, 8]), ("array", [1, 2, 3]), ("pretty values", [1, 4, 7])],
)
def test_a_position_is_the_line_or_in_a_file_of_one_line_the_item(reader_of, sharded, layout, positions):
    reader = reader_of("a.json", LAYOUTS[layout]([{"a": 1}] * 3).encode())
    assert [position for position, _ in sharded(reader, 4)] == positions


def test_far_into_a_file_a_position_is_the_byte_offset(reader_of, sharded, monkeypatch):
    monkeypatch.setattr(lines, "COUNTED_BYTES", 16)
    assert [position for position, _ in sharded(reader_of("a.jsonl", b'{"a":1}\n' * 5), 3)] == [1, 2, -16, -24, -32]


def test_only_plain_utf8_lines_are_seekable(reader_of):
    text = LAYOUTS["lines"](OBJECTS)
    forms = [text.encode(), text.encode("utf-16"), gzip.compress(text.encode()), dumps(OBJECTS).encode()]
    assert [reader_of("a.jsonl", data).seekable for data in forms] == [True, False, False, False]


@pytest.mark.parametrize(("broken", "reason"), BROKEN.items(), ids=range(len(BROKEN)))
@pytest.mark.parametrize("index", [0, 2, 5])
def test_a_broken_line_is_named_and_reading_goes_on(reader_of, broken, reason, index):
    rows = [dumps(record).encode() for record in OBJECTS]
    records = list(reader_of("a.jsonl", b"\n".join([*rows[:index], broken, *rows[index:]])).records())
    bad = records.pop(index)
    assert (bad.position, bad.value.reason) == (index + 1, reason)
    assert [record.value for record in records] == OBJECTS


@pytest.mark.parametrize(("broken", "reason"), BROKEN.items(), ids=range(len(BROKEN)))
def test_a_broken_item_spoils_only_itself(values, broken, reason):
    rows = [dumps(record).encode() for record in OBJECTS]
    found = values("a.json", b"[\n  " + b",\n  ".join([*rows[:2], broken, *rows[2:]]) + b"\n]")
    assert found.pop(2).reason == reason
    assert found == OBJECTS


@pytest.mark.parametrize("layout", ["array", "pretty array", "pretty values"])
@pytest.mark.parametrize("index", [0, 4])
def test_a_bare_word_spoils_only_its_record(values, layout, index):
    found = values("a.json", LAYOUTS[layout](OBJECTS).replace(f'"n": {index}', '"n": None').encode())
    assert found.pop(index).reason == "broken JSON"
    assert found == OBJECTS[:index] + OBJECTS[index + 1 :]


@pytest.mark.parametrize("layout", ["lines", "pretty array"])
def test_nan_in_an_extra_field_is_accepted(values, layout):
    data = LAYOUTS[layout]([{"text": "a", "score": float("nan")}, {"text": "b"}]).encode()
    assert [value["text"] for value in values("a.jsonl", data)] == ["a", "b"]


def test_files_joined_with_their_marks_are_read(values):
    assert values("a.jsonl", LAYOUTS["lines"](OBJECTS).encode("utf-8-sig") * 2) == OBJECTS * 2


def test_a_cut_array_is_refused(values):
    with pytest.raises(UserError, match=r"a\.json is a cut"):
        values("a.json", dumps(OBJECTS, indent=2).encode()[:-40])


@pytest.mark.parametrize("encoding", ["gb18030", "shift_jis", "euc_kr", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("layout", ["lines", "array", "pretty array"])
def test_another_encoding_needs_the_option(values, encoding, layout):
    records = [{"text": f"日本 能力 表 {number}"} for number in range(4)]
    data = LAYOUTS[layout](records).encode(encoding)
    assert values("a.json", data, encoding=encoding) == records
    with pytest.raises(UserError, match="Set encoding on the source"):
        values("a.json", data)


@given(
    start=st.sampled_from(["", "[\n", "{\n", "["]),
    parts=st.lists(st.sampled_from([*'[]{}",:\\\n\r 1é', '"a"', '{"a":1}', "Infinity", "\\ud800"]), max_size=30),
    chunk=st.integers(4, 30),
)
def test_any_jumble_gives_values_or_our_own_error(reader_of, sharded, start, parts, chunk):
    text = start + "".join(parts)
    try:
        with mock.patch("lightning_llm.data.formats.json_files._SAMPLED_CHUNKS", 1000):
            found = sharded(reader_of("a.json", text.encode()), 2, chunk)
    except UserError:
        assert text.lstrip().startswith("[")
    else:
        assert all(isinstance(value, Malformed | dict | list | str | int | float) for _, value in found)


def test_real_files_give_what_the_json_module_gives(values, real_data):
    for path in real_data.rglob("*.json"):
        assert values(path.name, path.read_bytes()) == json.loads(path.read_bytes())


@pytest.mark.parametrize("layout", ["lines", "array", "pretty values"])
@pytest.mark.parametrize("limit", [1, 100, 250])
def test_nesting_is_allowed_up_to_the_limit_and_brackets_in_text_do_not_count(values, layout, limit):
    def nested(levels):
        return {"text": "[{" * 300, "extra": json.loads("[" * (levels - 1) + "0" + "]" * (levels - 1))}

    within, beyond = values("a.json", LAYOUTS[layout]([nested(limit), nested(limit + 1)]).encode(), max_nesting=limit)
    assert within == nested(limit)
    assert "max_nesting" in beyond.detail


@pytest.mark.parametrize("opening", [b"[", b'[{"a":'])
def test_endless_nesting_is_refused_before_its_end_is_read(reader_of, opening):
    # Cut short, so that reading to the end would give another message.
    reader = reader_of("a.json", gzip.compress(opening * 20_000_000, 1)[:-100])
    with pytest.raises(UserError, match="far beyond max_nesting"):
        next(reader.records())


@pytest.mark.parametrize("record", [CONVERSATIONS[0], [{"From": "human", "value": "a"}], [5, 6, 7]])
def test_a_file_of_lines_may_hold_a_single_conversation(values, record):
    line = dumps(record).encode() + b"\n"
    assert values("a.jsonl", line) == values("a.JSONL.gz", gzip.compress(line)) == [record]
    assert values("a.json", line) == record
