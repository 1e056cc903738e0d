"""Images and their tags as people save them."""

import csv
import io
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lightning_llm import SFTDataModule, Source, UserError
from lightning_llm.data.cache.references import References
from lightning_llm.data.formats import ReadOptions, open_reader
from lightning_llm.data.formats.tags import TaggedReader
from lightning_llm.images.reading import read_image
from lightning_llm.images.records import illustrated
from lightning_llm.text.chat.messages import UnusableConversation
from tests.harness.tiny import write_jsonl
from tests.tasks import test_images
from tests.tasks.test_images import chat, data_of, png, shown

folder = test_images.folder


def colours(data):
    return [found for _, found in shown(data)]


@pytest.fixture(scope="module")
def tags_in(tmp_path_factory):
    """The tags that three records get from a file of these bytes."""
    path = write_jsonl(tmp_path_factory.mktemp("tags") / "a.jsonl", "abc")

    def read(content, encoding=None):
        path.with_suffix(".csv").write_bytes(content)
        reader = TaggedReader(
            open_reader(path, path.name, ReadOptions()), path.name, path.with_suffix(".csv"), encoding
        )
        return [record.value.tag for record in reader.records()]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
@pytest.mark.parametrize(
    "text",
    [
        "猫 1\n\nb",
        "猫 1\r\rb\r\r\r",
        '"猫 1","two\r\nlines"\r\n"",""\r\n "b" ,x\r\n',
        "猫 1;0,5\n;\nb;1,5\n",
        "猫 1,one; two\n,three; four\nb,five; six\n",
        "sep=;\n猫 1;x\n;\nb;y\n",
        "猫 1\tx, y\n\nb\tz\n",
    ],
)
def test_tags_are_the_same_however_they_were_saved(tags_in, text, encoding):
    assert tags_in(text.encode(encoding), "gb18030" if encoding == "gb18030" else None) == ["猫 1", "", "b"]


def test_a_name_may_hold_a_delimiter_and_garbled_names_are_refused(tags_in):
    assert tags_in(b'a;1\n"b,2"\nc\n') == ["a;1", "b,2", "c"]
    with pytest.raises(UserError, match=r"a.csv is not UTF-8"):
        tags_in("中文\nb\nc\n".encode("gb18030"))


@settings(max_examples=80)
@given(st.binary(max_size=12) | st.text('a",;\t\n\r\0\ufeff ', max_size=12).map(str.encode))
def test_any_tags_file_gives_a_tag_for_each_record_or_our_error(tags_in, content):
    try:
        tags = tags_in(content)
    except UserError:
        return
    assert list(map(type, tags)) == [str] * 3


NAMES = st.text("ab/. ", max_size=5).map(str.strip)


@settings(max_examples=50)
@given(st.lists(st.tuples(NAMES, st.text('a,;\t"\n')), min_size=3, max_size=3), st.sampled_from(",;\t"))
def test_tags_that_a_program_wrote_are_read_back(tags_in, rows, delimiter):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(rows)
    assert tags_in(file.getvalue().encode()) == [name for name, _ in rows]


KEYS = st.sampled_from(["images", "Image", "messages", "content", "type", "image_url", "bytes", "path", "url", 1])
WORDS = st.sampled_from(["image", "data:,=a", "data:,é", "~\ud800", "a\0", "[1", "[[]]", "file://", "a\\b", "x" * 5000])
LEAVES = WORDS | st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=2) | st.just(np.arange(2))
VALUES = st.recursive(LEAVES, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v, max_size=3), max_leaves=6)


@settings(max_examples=100)
@given(VALUES | st.fixed_dictionaries({"images": VALUES}), st.sampled_from(["", "/data"]))
def test_any_record_gives_images_or_a_counted_reason(value, start):
    found, files = illustrated(value, start, "{tag}")
    References().add(files)
    assert isinstance(found.pictures, UnusableConversation) or all(
        isinstance(each, str | bytes) for each in found.pictures
    )


def test_a_table_or_another_library_may_name_an_image_in_its_own_way(folder):
    (folder / "0").write_bytes(png("blue"))
    fields = [{"image": 0}, {"images": '["red.png", "blue.png"]'}, {"images": [], "image": f"file://{folder}/red.png"}]
    fields += [{"images": [None]}, {"image": {"bytes": None, "path": None}}, {"image": " "}]
    data = data_of(write_jsonl(folder / "a.jsonl", [chat("a", **each) for each in fields]))
    assert colours(data) == [["blue"], ["red", "blue"], ["red"], [], [], []]


def test_each_file_of_a_folder_has_its_own_tags_and_one_without_is_reported(folder):
    for part, colour in enumerate(("red", "blue")):
        write_jsonl(folder / f"a.{part}.jsonl", [chat("a")])
        (folder / f"a.{part}.tags.csv").write_text(f"{colour}.png\n")
    (folder / "b.csv").write_text("prompt,completion\nb,c\n<image>d,e\n")
    data = data_of(folder, image_tags="{stem}.tags.csv", max_bad_fraction=0.5)
    assert colours(data) == [["red"], ["blue"], []]
    assert data.report()["changed"] == {"no image_tags file beside its data": 1}
    assert data.report()["examples"]["wrong number of images"][0].endswith(f"There is no {folder / 'b.tags.csv'}")


def test_duplicates_and_held_out_records_follow_an_images_content_and_not_its_place(folder, tmp_path_factory):
    shutil.copyfile(folder / "red.png", folder / "copy.png")
    path = write_jsonl(folder / "a.jsonl", [chat("a", image=f"{name}.png") for name in ("red", "copy", "blue")])
    assert colours(data_of(path, dedup=True)) == [["red"], ["blue"]]
    write_jsonl(path, [chat(str(number), image="red.png") for number in range(16)])
    moved = shutil.copytree(folder, tmp_path_factory.mktemp("moved") / "data")
    assert shown(data_of(moved / "a.jsonl", val_size=8)) == shown(data_of(path, val_size=8))


def test_a_damaged_image_is_named_with_its_record(folder):
    (folder / "cut.png").write_bytes(png("red")[:50])
    data = data_of(write_jsonl(folder / "a.jsonl", [chat("a", image=name) for name in ("red.png", "cut.png")]))
    (example,) = data.report()["examples"]["unreadable image"]
    assert f"a.jsonl:2: unreadable image: {folder / 'cut.png'}" in example


def test_an_image_without_a_mark_stops_training_on_text_but_a_thumbnail_does_not(tmp_path):
    for number, image in enumerate(["images/1.JPG", "data:image/png;base64,AA=="]):
        with pytest.raises(UserError, match="set processor, or remove the field image"):
            SFTDataModule(
                write_jsonl(tmp_path / f"{number}.jsonl", [chat("a", image=image)]), tokenizer="bytes"
            ).report()
    path = write_jsonl(tmp_path / "a.jsonl", [chat("a", image=x) for x in ("https://a.invalid/1.jpg", "ubuntu:22.04")])
    assert SFTDataModule(path, tokenizer="bytes").report()["records_kept"] == 2


def test_sixteen_bit_grey_keeps_its_shades():
    Image.fromarray(np.array([[0, 128 * 257, 65535]], np.uint16)).save(file := io.BytesIO(), "PNG")
    assert np.asarray(read_image(file.getvalue(), 3))[0].tolist() == [[0] * 3, [128] * 3, [255] * 3]


def test_a_link_has_its_tags_and_images_beside_itself_and_they_follow_its_encoding(folder):
    (folder / "a.jsonl").symlink_to(write_jsonl(folder / "blobs" / "abc", [chat("<image>")]))
    (folder / "blue.png").rename(folder / "蓝色.png")
    (folder / "a.csv").write_bytes("蓝色.png".encode("gb18030"))
    assert colours(data_of(Source(folder, encoding="gb18030"), image_tags="{stem}.csv")) == [["blue"]]
