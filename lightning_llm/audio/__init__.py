"""Reading audio, finding the speech in it, and turning it into batches of features."""

from importlib.util import find_spec

from lightning_llm.errors import UserError

if _missing := [name for name in ("soundfile", "soxr", "webrtcvad") if find_spec(name) is None]:
    raise UserError(f"Speech needs {', '.join(_missing)}. Install the extra: pip install 'lightning-llm[speech]'")
