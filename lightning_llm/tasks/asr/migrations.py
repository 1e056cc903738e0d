"""How version 1 of the speech DataModule's state read its clips. A run that began that way goes on that way."""

from lightning_llm.audio.decoder import Decoder
from lightning_llm.audio.media import MediaReader
from lightning_llm.audio.reading import AudioReader, Clip, Hasher, Samples, UnusableAudio


class FirstPartReader(AudioReader):
    """Takes a cut file as far as it goes, of files that were joined only the first, and no m4a or webm."""

    def blocks(self, clip: Clip, max_seconds: float, hasher: Hasher) -> list[Samples]:
        return self.decode(clip, max_seconds, hasher).blocks

    def open(self, audio: str | bytes) -> Decoder:
        if isinstance(decoder := super().open(audio), MediaReader):
            decoder.close()
            raise UnusableAudio("corrupt audio", "this run began before m4a and webm could be read")
        return decoder
