"""The tokens that Whisper has around a transcript, among which is the clip's language."""

import re
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from lightning_llm.audio.transcripts import Labels
from lightning_llm.errors import UserError, suggestion

DETECT = -1
"""Among labels, stands for the language that the model will detect."""
# Thai, Lao, Burmese, Japanese and Chinese.
_WITHOUT_SPACES = re.compile("[\u0e00-\u0eff\u1000-\u109f\u3000-\u9fff]")


@dataclass(frozen=True)
class Prompt:
    """Labels are the language, the task and "no timestamps", then the text, and then the end.

    A model for English alone has neither a language nor a task.
    """

    languages: dict[str, int]
    """The token of each language by its code."""
    after_language: tuple[int, ...]
    end: int
    most_labels: int
    chosen: str | None = None
    """The language of all clips."""
    otherwise: str | None = None
    """The language of a clip whose record names none."""

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, is_multilingual: bool, most_labels: int) -> "Prompt":
        ids = tokenizer.get_vocab()
        languages = {code: ids[f"<|{code}|>"] for code in LANGUAGES if is_multilingual and f"<|{code}|>" in ids}
        after = [*["<|transcribe|>"] * is_multilingual, "<|notimestamps|>"]
        return cls(languages, tuple(ids[token] for token in after), ids["<|endoftext|>"], most_labels)

    def code_of(self, language: str) -> str:
        """From a name, a code, a locale or a token, such as `German`, `de`, `de-CH` or `<|de|>`."""
        name = language.strip("<|> ").lower()
        code: str = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
        if code not in (self.languages or ["en"]):
            known = [*self.languages, *(LANGUAGES[each] for each in self.languages)]
            cause = f"is not one that Whisper knows.{suggestion(name, known)}" if known else "is not English."
            raise UserError(f'The language "{language:.40}" {cause}')
        return code

    def language_of(self, stated: object) -> str | None:
        """Of a record that states this. None if the model has to detect it."""
        if self.chosen or not self.languages:
            return self.chosen or "en"
        return self.code_of(str(stated)) if stated and stated == stated else self.otherwise

    def opening(self, language: str | None) -> list[int]:
        first = [DETECT if language is None else self.languages[language]] if self.languages else []
        return [*first, *self.after_language]

    def labels(self, text: Labels, language: str | None) -> Labels:
        return np.array([*self.opening(language), *text, self.end], np.int32)


def spaced(text: str) -> str:
    """Whisper learnt each word with the space before it, the first one too, in the scripts that have spaces."""
    return f" {text}" if text and not _WITHOUT_SPACES.match(text) else text
