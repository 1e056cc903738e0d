"""Speech took a cut file as far as it went, and of files that were joined only the first."""

from lightning_llm.audio.reading import AudioReader, Clip, Hasher, Samples


class FirstPartReader(AudioReader):
    def _blocks(self, clip: Clip, max_seconds: float, hasher: Hasher) -> list[Samples]:
        return self._decode(clip, max_seconds, hasher).blocks
