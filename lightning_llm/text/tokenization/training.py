"""Training a byte-level BPE of the kind that tokie takes: GPT-2's words, with each digit by itself."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from lightning_llm.errors import UserError
from lightning_llm.text.chat.template import with_template
from lightning_llm.text.tokenization.bulk import BulkTokenizer

CHATML = """\
{%- for message in messages -%}
    {{- "<|im_start|>" ~ message.role ~ "\\n" ~ (message.content or "") ~ "<|im_end|>\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- "<|im_start|>assistant\\n" -}}{%- endif -%}
"""

_BYTES = 256
# Of each source, one text in so many is kept out of training, up to a number, to measure the tokenizer on.
_ONE_IN, _MOST_MEASURED = 20, 500


@dataclass(frozen=True)
class Design:
    """All of a tokenizer that is not learnt. `chat_template` is `chatml`, or whatever a DataModule's may be."""

    vocab_size: int
    masked: bool = False
    chat_template: str = "chatml"
    special_tokens: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.vocab_size <= (least := _BYTES + self._special_count()):
            raise UserError(
                f"vocab_size is {self.vocab_size}, but the bytes and the special tokens take {least}. Raise it."
            )

    def train(self, texts: Iterable[str], show_progress: bool = False) -> PreTrainedTokenizerBase:
        """The special tokens take the last ids. Too little text gives fewer tokens than `vocab_size`."""
        backend = _trained(texts, self.vocab_size - self._special_count(), show_progress)
        if learnt := [token for token in self.special_tokens if backend.token_to_id(token) is not None]:
            raise UserError(f"The special token {learnt[0]} is also ordinary text. Mark it, as in <|{learnt[0]}|>.")
        return self._completed(backend)

    def _special_count(self) -> int:
        return len(self._completed(_trained([], _BYTES, False))) - _BYTES

    def _completed(self, backend: Tokenizer) -> PreTrainedTokenizerBase:
        roles = {"eos_token": "<|endoftext|>", "pad_token": "<|pad|>"}
        others = ["<|im_start|>", "<|im_end|>"] if self.chat_template == "chatml" else []
        if self.masked:
            roles, others = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "cls", "sep", "mask")}, []
        # A word's token holds the space before it, and so must the mask that stands for one.
        tokens = [*roles.values(), *others, *self.special_tokens]
        backend.add_special_tokens([AddedToken(each, lstrip=each == "[MASK]", normalized=False) for each in tokens])
        if self.masked:
            frame = [(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
            backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", frame)
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend,
            extra_special_tokens=[*others, *self.special_tokens],
            clean_up_tokenization_spaces=False,
            model_input_names=["input_ids", "attention_mask"],
            **roles,
        )
        template = CHATML if self.chat_template == "chatml" else self.chat_template
        return tokenizer if self.masked else with_template(tokenizer, template)


def set_aside(sample: Mapping[str, Sequence[str]]) -> tuple[list[str], dict[str, list[str]]]:
    """The texts to train on, and those of each source to measure on. A source of one text gives it to both."""
    trained, measured = [], {}
    for source, texts in sample.items():
        distinct = list(dict.fromkeys(texts))
        measured[source] = distinct[: min(-(-len(distinct) // _ONE_IN), _MOST_MEASURED)]
        apart = set(measured[source]) if len(distinct) > 1 else set()
        trained += [text for text in texts if text not in apart]
    return trained, measured


def bytes_a_token(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> float:
    return sum(len(text.encode()) for text in texts) / max(sum(map(len, BulkTokenizer(tokenizer).encode(texts))), 1)


def _trained(texts: Iterable[str], size: int, show_progress: bool) -> Tokenizer:
    backend, words = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, initial_alphabet=words.alphabet(), show_progress=show_progress
    )
    backend.train_from_iterator(texts, trainer)
    return backend
