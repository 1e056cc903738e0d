"""From a path or a file's bytes to pixels."""

import hashlib
import io
import os
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from lightning_llm.errors import import_extra

Picture = str | bytes
"""A path, or the content of an image file."""

MAX_PIXELS = 100_000_000
# Pillow would hand some others, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


class Unreadable(Exception):
    """An image to skip. The arguments are a short, fixed reason to count by, and the detail."""


def pillow() -> Any:
    for module in ("torchvision", "PIL.ImageOps"):
        import_extra(module, "images", "A model that sees images")
    return import_module("PIL")


def read_image(picture: Picture, max_pixels: int) -> Any:
    """A Pillow image, in RGB and upright. Its size is checked before anything is decoded."""
    library, name = pillow(), picture if isinstance(picture, str) else "the image inside the record"
    if isinstance(picture, str) and not os.path.isfile(picture):  # noqa: PTH113  (Path raises for too long a name.)
        raise Unreadable("missing image", name)
    # Pillow has a limit of its own, which would overrule a higher one.
    if library.Image.MAX_IMAGE_PIXELS is not None:
        library.Image.MAX_IMAGE_PIXELS = max(library.Image.MAX_IMAGE_PIXELS, max_pixels)
    try:
        file = picture if isinstance(picture, str) else io.BytesIO(picture)
        with warnings.catch_warnings(action="ignore"), library.Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height <= max_pixels:
                return _on_white(_in_bytes(library.ImageOps.exif_transpose(image)))
    except library.Image.DecompressionBombError:
        pass
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        raise Unreadable("unreadable image", f"{name} is damaged, or is none of {', '.join(_FORMATS)}") from error
    raise Unreadable("image too large", f"{name} has more than max_image_pixels, which is {max_pixels:,}")


def as_file(image: Any) -> bytes:
    """A Pillow image as a PNG file, which loses nothing that `read_image` would keep."""
    upright = _on_white(_in_bytes(pillow().ImageOps.exif_transpose(image)))
    upright.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def content_digest(picture: Picture) -> bytes:
    """A digest of an image file's bytes: the same wherever it lies, on disk or inside a record."""
    with io.BytesIO(picture) if isinstance(picture, bytes) else Path(picture).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _in_bytes(image: Any) -> Any:
    """Pillow would clip 16-bit grey, as scans and X-rays have it, to nearly all white."""
    if not image.mode.startswith("I;16"):
        return image
    return pillow().Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))


def _on_white(image: Any) -> Any:
    """The image in RGB on a white ground, since transparent pixels are often stored as black, like the drawing."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    canvas = pillow().Image
    return canvas.alpha_composite(canvas.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
