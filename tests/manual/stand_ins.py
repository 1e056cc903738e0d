"""A tiny model or a small file for each that the manual names. A folder with a Hub's name is loaded in its place."""

import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from transformers import AutoProcessor, Idefics3ImageProcessor, Idefics3Processor

from lightning_llm import SFTModule
from lightning_llm.demos.data import sums
from lightning_llm.demos.speech import speak
from lightning_llm.text.tokenization.tokenizer import load_tokenizer
from tests.audio import models
from tests.audio.clips import write_audio
from tests.cli.test_handing_on import write_task
from tests.harness.tiny import documents, write_jsonl
from tests.tasks.chats import conversations, feedback, labelled, pairs, saved_model
from tests.tasks.judges import reward_model
from tests.tasks.pictures import IDEFICS, SMOLVLM

# More than any example holds out for validation.
RECORDS = 210
LANGUAGE_MODELS = (
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "distilbert/distilgpt2",
    "distilbert/distilbert-base-uncased",
)


def write_stand_ins(folder):
    for name in LANGUAGE_MODELS:
        saved_model(folder / name)
    SFTModule(str(folder / LANGUAGE_MODELS[0])).export(folder / "my-model")
    write_image_text_model(folder / SMOLVLM)
    models.whisper(folder / "openai/whisper-tiny")
    models.ctc(folder / "facebook/wav2vec2-base-960h")
    for name in ("corpus/a.jsonl", "corpus/web/a.jsonl", "corpus/code/a.jsonl", "corpus/poems/a.jsonl"):
        write_jsonl(folder / name, documents(RECORDS, seed=name))
    (folder / "notes.txt").write_bytes("第一段。\n\n第二段。\n".encode("gb18030"))
    write_jsonl(folder / "chats/a.jsonl", conversations(RECORDS))
    write_jsonl(folder / "chats.jsonl", conversations(RECORDS))
    write_jsonl(folder / "conversations.jsonl", conversations(60))
    write_jsonl(folder / "pairs/a.jsonl", pairs(RECORDS))
    write_jsonl(folder / "reviews.jsonl", labelled(RECORDS))
    write_jsonl(folder / "feedback.jsonl", feedback(RECORDS))
    reward_model(folder / "my-reward-model")
    for name in ("gsm8k.jsonl", "mmlu/test.jsonl"):
        write_jsonl(
            folder / "benchmarks" / name, [{"question": f"Which of all these words is not in the file {name}?"}]
        )
    write_jsonl(folder / "problems.jsonl", list(sums())[:110])
    for name in ("photo.jpg", "cat.jpg"):
        Image.new("RGB", (32, 32), "red").save(folder / name)
    write_clips(folder)
    write_task(folder).rename(folder / "my_task.yaml")


def remote_files():
    """What the stand-in for the hubs holds."""
    pq.write_table(pa.table({"text": documents(RECORDS)}), file := io.BytesIO())
    return {"sample/10BT/0.parquet": file.getvalue()}


def write_image_text_model(folder):
    tokenizer, size = load_tokenizer("bytes"), {"longest_edge": 32}
    images = Idefics3ImageProcessor(size=size, max_image_size=size)
    processor = Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template)
    config = IDEFICS | {"image_token_id": processor.image_token_id}
    SFTModule(model_config=config, tokenizer=processor.tokenizer).export(folder)
    processor.save_pretrained(folder)
    assert AutoProcessor.from_pretrained(folder).image_seq_len == 4


def write_clips(folder):
    for name in ("clip.wav", "audio/0001.flac", "fsdd/recordings/7_theo_0.wav", "fsdd/recordings/7_theo_9.wav"):
        write_audio(folder / name, speak("open the door", 0))
    clips = [{"audio_path": f"audio/{number}.wav", "transcription": "go"} for number in range(105)]
    for number, clip in enumerate(clips):
        write_audio(folder / clip["audio_path"], speak("go", number))
    write_jsonl(folder / "clips.jsonl", clips)


def add_record(path, text):
    with path.open("a") as file:
        print(json.dumps(json.loads(text)), file=file)


def as_after_the_sft_recipe(folder):
    shutil.copytree(folder / "my-model", folder / "runs/smollm2_sft/model")
