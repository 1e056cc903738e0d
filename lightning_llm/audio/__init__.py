"""Reading audio, finding the speech in it, and turning it into batches of features."""

from lightning_llm.errors import import_extra

for _module in ("soundfile", "soxr", "webrtcvad", "torchaudio"):
    import_extra(_module, "speech", "Speech")
