"""A few records for each task, and the batches that a file of them gives."""

import torch

from lightning_llm import ASRDataModule, DPODataModule, GRPODataModule, MLMDataModule, PretrainDataModule, SFTDataModule
from lightning_llm.demos.speech import speak
from tests.audio.clips import write_audio

TEXTS = ["日本 能力 表, one", 'say "two"; 東京', "three 山 川", "10"]
TASKS = {
    "pretrain": (PretrainDataModule, {"max_length": 16}),
    "mlm": (MLMDataModule, {"max_length": 16, "mask_token": "<mask>"}),
    "sft": (SFTDataModule, {}),
    "dpo": (DPODataModule, {}),
    "grpo": (GRPODataModule, {"truncation_mode": "keep_end"}),
    "asr": (ASRDataModule, {}),
}


def records_for(task, folder, texts=TEXTS):
    """Flat, so that a table can hold them. The last field is the text."""
    if task == "asr":
        clips = [write_audio(folder / f"{n}.wav", speak("go", n)) for n in range(len(texts))]
        return [{"audio_path": str(clip), "transcription": text} for clip, text in zip(clips, texts, strict=True)]
    beside = {"sft": {"question": "Q"}, "dpo": {"prompt": "Q", "rejected": "no"}}.get(task, {})
    return [beside | {{"sft": "answer", "dpo": "chosen", "grpo": "question"}.get(task, "text"): text} for text in texts]


def data_for(task, source, **settings):
    kind, own = TASKS[task]
    return kind(source, **{"tokenizer": "bytes", "shuffle": False} | own | settings)


def batches(data):
    """Every tensor of an epoch, as lists."""
    loader = data.train_dataloader()
    return [{name: part.tolist() for name, part in batch.items() if torch.is_tensor(part)} for batch in loader]
