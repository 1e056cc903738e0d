"""`demo://images`: one coloured shape on a plain ground, and a question that only the picture answers."""

import base64
import io
from collections.abc import Iterator
from random import Random

from lightning_llm.errors import import_extra

COLOURS = {"red": (220, 40, 40), "green": (30, 170, 60), "blue": (40, 70, 220), "yellow": (235, 205, 30)}
_RECORDS = 600
_SIDE = 32


def records() -> Iterator[dict[str, object]]:
    import_extra("PIL", "images", "demo://images")
    return map(record, range(_RECORDS))


def record(seed: int) -> dict[str, object]:
    """The image is inside it, as a `data:` URL. Every tenth has none."""
    if seed % 10 == 0:
        return {"prompt": "Which colours are there?", "completion": ", ".join(COLOURS)}
    random = Random(seed)
    colour, side = random.choice(list(COLOURS)), random.choice(["left", "right"])
    question, answer = random.choice([("Which colour?", colour), ("Which side?", side)])
    url = "data:image/png;base64," + base64.b64encode(_draw(random, colour, side)).decode()
    return {"prompt": f"<image>{question}", "completion": answer, "images": [url]}


def _draw(random: Random, colour: str, side: str) -> bytes:
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (_SIDE, _SIDE), (random.randint(120, 136),) * 3)
    size = random.randint(12, 16)
    left = random.randint(0, _SIDE // 2 - size) + (_SIDE // 2 if side == "right" else 0)
    top = random.randint(0, _SIDE - size)
    pen = ImageDraw.Draw(image)
    random.choice([pen.ellipse, pen.rectangle])((left, top, left + size - 1, top + size - 1), COLOURS[colour])
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
