"""The CTC models of transformers: wav2vec2, HuBERT, WavLM, w2v-BERT and their like."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lightning_llm.audio.batched_features import inside, kaldi, masked, normalised, waveforms_of
from lightning_llm.audio.frontend import Frontend
from lightning_llm.audio.reading import SAMPLE_RATE
from lightning_llm.compat.transformers import outputs_for
from lightning_llm.modeling.speech.ctc import CTCListener
from lightning_llm.modeling.speech.listener import Batch, numpy_following_torch
from lightning_llm.modeling.state import overridden
from lightning_llm.modeling.transfer import on_host

_HOP, _REACH = 160, 400
_VARIANCE_FLOOR = 1e-7


def hears_waveforms(extractor: Any) -> bool:
    """The others take stacked frames of Kaldi's fbank."""
    return bool(extractor.feature_size == 1)


def subsampling_of(config: Any, extractor: Any) -> int:
    """How many frames of 10 ms make one output."""
    adapter = config.adapter_stride**config.num_adapter_layers if getattr(config, "add_adapter", False) else 1
    return int(adapter * (max(prod(config.conv_stride) // _HOP, 1) if hears_waveforms(extractor) else extractor.stride))


class Wav2VecListener(CTCListener):
    model: Any

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase, extractor: Any) -> None:
        self.model, self._tokenizer, self._extractor, self._config = model, tokenizer, extractor, model.config
        self.frontend, self.blank = Frontend(), model.config.pad_token_id
        self.seconds_an_output = subsampling_of(model.config, extractor) * _HOP / SAMPLE_RATE

    def logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs, lengths = self.inputs(batch)
        with overridden(self._without_padding(batch)), numpy_following_torch():
            logits = self.model(inputs.to(self.weight.dtype), attention_mask=inside(lengths, inputs.shape[1]).long())[0]
        return logits, outputs_for(self.model, lengths)

    def inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """What the model's feature extractor gives, and each clip's length in that."""
        waveforms = waveforms_of(batch, self.send)
        # The model refuses to train on fewer outputs than one of its masks is long.
        fewest = _REACH + round(self._config.mask_time_length * self.seconds_an_output * SAMPLE_RATE)
        waveforms = F.pad(waveforms, (0, max(fewest - waveforms.shape[1], 0)))
        if hears_waveforms(self._extractor):
            lengths = batch["waveform_lengths"]
            if self._extractor.do_normalize:
                waveforms = normalised(waveforms[..., None], lengths, "per_clip", _VARIANCE_FLOOR)[..., 0]
            return waveforms, lengths
        frames, stride = batch["mel_lengths"], self._extractor.stride
        mel = masked(normalised(kaldi(waveforms, self.send), frames, "per_bin", _VARIANCE_FLOOR, correction=1), batch)
        stacked = mel[:, : mel.shape[1] // stride * stride].unflatten(1, (-1, stride)).flatten(2)
        return stacked, (frames // stride).clamp(min=1)

    def spell(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, group_tokens=False, skip_special_tokens=True))

    def _without_padding(self, batch: Batch) -> Iterator[tuple[object, str, Any]]:
        """The base models normalise their first convolution over time, so padding would change every output."""
        if getattr(self._config, "feat_extract_norm", None) != "group":
            return
        layer = self.model.base_model.feature_extractor.conv_layers[0]
        lengths = (on_host(batch["waveform_lengths"]) - self._config.conv_kernel[0]) // self._config.conv_stride[0] + 1
        yield layer.layer_norm, "forward", partial(_norm_of_each_clip, layer.layer_norm, lengths.tolist())
        # It would be computed again once the norm is the plain one.
        yield layer, "gradient_checkpointing", False


def _norm_of_each_clip(norm: nn.GroupNorm, lengths: list[int], hidden: Tensor) -> Tensor:
    clips = (nn.GroupNorm.forward(norm, clip[None, :, :length]) for clip, length in zip(hidden, lengths, strict=True))
    return torch.cat([F.pad(clip, (0, hidden.shape[2] - clip.shape[2])) for clip in clips])
