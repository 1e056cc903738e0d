"""Taking a record apart into its conversation, with `<image>` wherever one is shown, and its images."""

import base64
import binascii
import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import orjson

from lightning_llm.data.formats.tags import Tagged
from lightning_llm.images.reading import Picture, as_file, pillow
from lightning_llm.text.chat.messages import IMAGE, UnusableConversation, first_of, malformed
from lightning_llm.text.fields import folded

_PARTS = ("image", "image_url", "input_image")
_NOT_IN_A_PATH = re.compile("[\0\ud800-\udfff]")


class Illustrated(NamedTuple):
    record: Any
    pictures: list[Picture]
    absent_tags: str = ""
    """The tags file that was looked for in vain."""
    fault: UnusableConversation | None = None


def illustrated(value: Any, folder: str, path_form: str) -> tuple[Illustrated, list[str]]:
    """A record with its images, and the files that it depends on. Paths start from `folder` (empty if remote)."""
    record, given, files, absent = value, [], [], ""
    if isinstance(value, Tagged):
        record, given, files = value.record, [value.tag] * bool(value.tag), [value.file]
        absent = value.file if value.tag is None else ""
    if isinstance(record, dict):
        record = folded(record)
        given += _listed(record.get("images")) or _listed(record.get("image"))
        record = {key: item for key, item in record.items() if key not in ("images", "image")}
    inline: list[Any] = []
    record = _with_marks(record, inline)
    try:
        pictures = [_picture(item, folder, path_form) for item in given or inline]
    except UnusableConversation as fault:
        return Illustrated(record, [], fault=fault), files
    return Illustrated(record, pictures, absent), files + [each for each in pictures if isinstance(each, str)]


def _listed(named: Any) -> list[Any]:
    """A table leaves a cell empty for no image, and holds a list as its JSON text. 0 is a tag like any other."""
    if isinstance(named, str) and named.lstrip().startswith("["):
        with suppress(orjson.JSONDecodeError):
            named = orjson.loads(named)
    return [item for item in (named if isinstance(named, list | tuple) else [named]) if not _is_blank(item)]


def _is_blank(item: Any) -> bool:
    if isinstance(item, dict):
        return all(value is None for value in item.values())
    if isinstance(item, np.ndarray):
        return not item.size
    return item is None or (isinstance(item, str) and not item.strip()) or (isinstance(item, float) and item != item)


def _with_marks(value: Any, found: list[Any], is_part: bool = False) -> Any:
    """A message's part that is an image becomes the mark, and what it names goes into `found`."""
    if isinstance(value, list):
        return value if value and type(value[0]) is int else [_with_marks(item, found, is_part) for item in value]
    if not isinstance(value, dict):
        return value
    fields = folded(value)
    if is_part and str(fields.get("type")).strip().lower() in _PARTS:
        if (named := first_of(fields, "image", "image_url", "url", "path")) is not None:
            found.append(named)
        return {"type": "text", "text": IMAGE}
    return {key: _with_marks(item, found, str(key).strip().lower() == "content") for key, item in value.items()}


def _picture(given: Any, folder: str, path_form: str) -> Picture:
    if isinstance(given, dict):
        given = first_of(folded(given), "bytes", "path", "url")
    if isinstance(given, bytes):
        return given
    if isinstance(given, pillow().Image.Image):
        return as_file(given)
    if type(given) not in (str, int) or _NOT_IN_A_PATH.search(name := str(given).strip()):
        raise malformed("not an image", "an image is a path, a file's bytes, a data: URL or a Pillow image")
    if name.startswith("data:"):
        try:
            return base64.b64decode(name.partition(",")[2])
        except (binascii.Error, ValueError) as error:
            raise malformed("not an image", "its data: URL is not base64") from error
    if "://" in (path := os.path.expanduser(path_form.replace("{tag}", name).removeprefix("file://"))):  # noqa: PTH111
        raise malformed("image at a URL", "images are not downloaded. Put them on disk, or inside Parquet files")
    if not folder and not os.path.isabs(path):  # noqa: PTH117
        raise malformed("image beside a remote file", "set image_path to a local folder, as /images/{tag}")
    whole = os.path.join(folder, path)  # noqa: PTH118
    return whole if "\\" not in path or os.path.exists(whole) else whole.replace("\\", "/")  # noqa: PTH110
