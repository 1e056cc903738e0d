"""How version 1 of the speech DataModule's state read its clips. A run that began that way goes on that way."""

from lightning_llm.audio.reading import AudioReader, Clip, Hasher, Samples


class FirstPartReader(AudioReader):
    """Takes a cut file as far as it goes, and of files that were joined only the first."""

    def blocks(self, clip: Clip, max_seconds: float, hasher: Hasher) -> list[Samples]:
        return self.decode(clip, max_seconds, hasher).blocks
