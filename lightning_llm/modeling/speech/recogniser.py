"""A speech encoder with a CTC head, its tokenizer and its feature settings, and the folder that holds them all.

The folder has `config.json`, `model.safetensors` and `tokenizer/`. Loading it runs no code.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lightning_llm.audio.batched_features import mel_of
from lightning_llm.audio.batches import pad_features
from lightning_llm.audio.features import BINS
from lightning_llm.audio.frontend import Frontend
from lightning_llm.audio.reading import SAMPLE_RATE, Samples
from lightning_llm.errors import UserError, one_line, require_readable_version
from lightning_llm.modeling.loading.blueprint import pack_files, unpacked
from lightning_llm.modeling.loading.card import Facts
from lightning_llm.modeling.loading.exports import exporting, is_recogniser, write_card
from lightning_llm.modeling.loading.source import export_in
from lightning_llm.modeling.speech.conformer import Conformer, ConformerConfig
from lightning_llm.modeling.speech.ctc import CTCListener
from lightning_llm.modeling.speech.listener import Batch
from lightning_llm.modeling.state import evaluating
from lightning_llm.text.tokenization.tokenizer import load_tokenizer

FORMAT_VERSION = 1
KIND = "speech"
_PROBED_FRAMES = 192
_CARD = {"library": "lightning-llm", "pipeline": "automatic-speech-recognition"}


class Recogniser(nn.Module):
    """`encoder` is the settings of a Conformer, or a module from (mel, lengths) to (hidden states, lengths)."""

    def __init__(
        self, encoder: ConformerConfig | nn.Module, tokenizer: PreTrainedTokenizerBase, frontend: Frontend
    ) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.frontend = frontend
        self.conformer = encoder if isinstance(encoder, ConformerConfig) else None
        self.encoder = Conformer(encoder, BINS) if isinstance(encoder, ConformerConfig) else encoder
        width, self.subsampling = measure(encoder)
        # Id 0 is a real token in many tokenizers, so the blank is a class of its own after the last.
        self.head = nn.Linear(width, max(tokenizer.get_vocab().values()) + 2)

    def forward(self, mel: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        hidden, lengths = self.encoder(mel, lengths)
        return self.head(hidden), lengths

    @torch.no_grad()
    def relabel(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Change one `chars` tokenizer for another. A new character starts as unlikely as `<unk>` has become."""
        known, new = self.tokenizer.get_vocab(), tokenizer.get_vocab()
        rows = [*(known.get(symbol, self.tokenizer.unk_token_id) for symbol in sorted(new, key=new.__getitem__)), -1]
        self.head.weight, self.head.bias = nn.Parameter(self.head.weight[rows]), nn.Parameter(self.head.bias[rows])
        self.head.out_features, self.tokenizer = len(rows), tokenizer

    def save(self, folder: Path, facts: Facts | None = None) -> None:
        with exporting(folder) as partial:
            self._save_description(partial)
            _save_weights(self.state_dict(), partial)
            write_card(partial, (facts or {}) | _CARD)

    def description(self) -> dict[str, str]:
        """The files of an export but for the weights, as plain values for a checkpoint."""
        return pack_files(self._save_description)

    @classmethod
    def described(cls, description: Mapping[str, str], encoder: nn.Module | None) -> "Recogniser":
        """The model that a checkpoint's `description` gives, with random weights."""
        with unpacked(description) as folder:
            return cls._without_weights(folder, "The checkpoint", encoder)

    @classmethod
    def load(cls, folder: Path, encoder: nn.Module | None = None) -> "Recogniser":
        """Load an export or a finished run. A model with a user's own encoder needs an instance of that."""
        folder = Path(export_in(str(folder)))
        model = cls._without_weights(folder, str(folder), encoder)
        try:
            model.load_state_dict(load_file(folder / "model.safetensors"))
        except (OSError, SafetensorError, RuntimeError) as error:
            cause = one_line(error)
            raise UserError(f"{folder / 'model.safetensors'} is damaged, or is not this model's: {cause}") from error
        return model

    @classmethod
    def _without_weights(cls, folder: Path, name: str, encoder: nn.Module | None) -> "Recogniser":
        if not is_recogniser(folder):
            raise UserError(f"{name} is not a speech model. Give a finished run, or a folder that export wrote.")
        config = json.loads((folder / "config.json").read_bytes())
        require_readable_version(name, config.get("version"), FORMAT_VERSION)
        try:
            frontend, own = Frontend(**config["frontend"]), config["own_encoder"]
            conformer = None if own else ConformerConfig.of(config["conformer"])
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{name} has a damaged config.json ({error}). Export the model again.") from error
        if conformer is not None and encoder is not None:
            raise UserError(f"{name} holds a Conformer, so it takes no encoder.")
        if (chosen := conformer or encoder) is None:
            raise UserError(f"{name} was trained with an encoder of your own, {own}. Give one like it as encoder.")
        return cls(chosen, load_tokenizer(folder / "tokenizer"), frontend)

    def _save_description(self, folder: Path) -> None:
        encoder = type(self.encoder)
        config = {
            "kind": KIND,
            "version": FORMAT_VERSION,
            "frontend": asdict(self.frontend),
            "conformer": self.conformer and asdict(self.conformer),
            "own_encoder": None if self.conformer else f"{encoder.__module__}.{encoder.__qualname__}",
        }
        self.tokenizer.save_pretrained(folder / "tokenizer")
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")


class OwnListener(CTCListener):
    """Of a `Recogniser`. It has heard nothing but single clips, so a long recording is cut at every pause."""

    model: Recogniser
    joins_pieces = False

    def __init__(self, model: Recogniser) -> None:
        self.model, self.frontend, self.blank = model, model.frontend, model.head.out_features - 1
        self.seconds_an_output = model.subsampling * model.frontend.fbank.hop / SAMPLE_RATE

    def batch_of(self, clips: list[Samples], languages: Sequence[object]) -> dict[str, Any]:
        return pad_features(list(map(self.frontend.fbank.compute, clips)), self.frontend.normalize)

    def logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        mel = batch["mel"] if "mel" in batch else mel_of(batch, self.frontend, self.send)
        found: tuple[Tensor, Tensor] = self.model(mel.to(self.weight.dtype), batch["mel_lengths"])
        return found

    def spell(self, ids: list[int]) -> str:
        return str(self.model.tokenizer.decode(ids, skip_special_tokens=True))


def measure(encoder: ConformerConfig | nn.Module) -> tuple[int, int]:
    """The width of an encoder's hidden states, and how many frames make one. A user's own is run to find out."""
    if isinstance(encoder, ConformerConfig):
        return encoder.hidden_size, encoder.subsampling
    like = next(encoder.parameters(), torch.empty(0))
    lengths = torch.tensor([_PROBED_FRAMES], device=like.device)
    with torch.no_grad(), evaluating(encoder):
        output = encoder.eval()(like.new_zeros(1, _PROBED_FRAMES, BINS), lengths)
    if not isinstance(output, tuple | list) or [getattr(part, "ndim", None) for part in output] != [3, 1]:
        raise UserError("encoder(mel, lengths) must return hidden states [clips, outputs, width] and lengths [clips].")
    return output[0].shape[2], max(1, round(_PROBED_FRAMES / max(1, int(output[1]))))


def export_checkpoint(checkpoint: Mapping[str, Any], folder: Path) -> None:
    """Write a checkpoint as an export. No model is built, so this serves a user's own encoder too."""
    weights = checkpoint["state_dict"].items()
    with unpacked(checkpoint["lightning_llm"]["description"]) as described, exporting(folder) as partial:
        shutil.copytree(described / "tokenizer", partial / "tokenizer")
        shutil.copyfile(described / "config.json", partial / "config.json")
        _save_weights({name.removeprefix("model."): w for name, w in weights if name.startswith("model.")}, partial)
        write_card(partial, checkpoint["lightning_llm"].get("card", {}) | _CARD)


def _save_weights(weights: Mapping[str, Tensor], folder: Path) -> None:
    # safetensors refuses tensors that share memory, as tied weights do.
    copies = {name: weight.detach().cpu().contiguous().clone() for name, weight in weights.items()}
    save_file(copies, folder / "model.safetensors")
