"""Image-text SFT, against transformers' own processor and forward pass."""

import base64
import copy
import io
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    Qwen2VLImageProcessor,
    Qwen2VLProcessor,
    Qwen2VLVideoProcessor,
    pipeline,
)

from lightning_llm import DPODataModule, SFTDataModule, SFTModule, UserError
from lightning_llm.cli import main
from lightning_llm.cli.init import shipped_configs
from lightning_llm.demos.images import record
from tests.harness.launch import succeed
from tests.harness.promises import metrics
from tests.harness.tiny import LLAMA, check_same_weights, exported, sequences_of, trainer, write_jsonl
from tests.tasks.chats import BYTES, PLAIN_SGD, Logged
from tests.tasks.pictures import IDEFICS, LLAVA, LLAVA_PROCESSOR, SMOLVLM, TOWER

IMAGE = BYTES.convert_tokens_to_ids("<image>")


def png(colour, size=(20, 12)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def chat(question, answer="ok", **fields):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **fields}


@pytest.fixture
def folder(tmp_path):
    for colour in ("red", "blue"):
        (tmp_path / f"{colour}.png").write_bytes(png(colour))
    return tmp_path


def data_of(path, **options):
    options = {"processor": LLAVA_PROCESSOR, "max_length": 128, "shuffle": False} | options
    return SFTDataModule(path, **options)


def shown(data):
    """Each sequence's text, with the colour of each of its images."""
    found = []
    for batch in data.train_dataloader():
        for ids, inputs in zip(sequences_of(batch), batch["images"], strict=True):
            colours = [("red", "green", "blue")[pixels[:, 0, 0].argmax()] for pixels in inputs.get("pixel_values", [])]
            found.append((BYTES.decode(ids), colours))
    return found


RED_THEN_BLUE = [(f"<user>{'<image>' * 4}a{'<image>' * 4}</s><assistant><answer>ok</answer></s>", ["red", "blue"])]
URL = "data:image/png;base64," + base64.b64encode(png("blue")).decode()
TEXT, PART = {"type": "text", "text": "a"}, {"type": "image"}


@pytest.mark.parametrize(
    "written",
    [
        chat("<image>a<image>", images=["red.png", "blue.png"]),
        chat("<image>a<image>", Images=[{"path": ".\\red.png"}, URL]),
        chat([PART, TEXT, PART], images=["red.png", "blue.png"]),
        chat([PART | {"image": "red.png"}, TEXT, {"type": "image_url", "image_url": {"url": URL}}]),
    ],
)
def test_every_way_to_name_images_gives_the_same_sequence(folder, written):
    assert shown(data_of(write_jsonl(folder / "a.jsonl", [written]))) == RED_THEN_BLUE


def test_images_come_from_inside_parquet_and_open_the_question_if_nothing_places_them(tmp_path):
    rows = [chat("a", image={"bytes": png("blue"), "path": "gone.png"}), chat("b", image=None)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    (first, colours), (second, none) = shown(data_of(tmp_path / "a.parquet"))
    assert (first.partition("</s>")[0], colours) == (f"<user>{'<image>' * 4}a", ["blue"])
    assert (second.partition("</s>")[0], none) == ("<user>b", [])


def test_a_pickle_of_ids_takes_its_images_from_the_csv_beside_it(folder):
    texts = [f"<user>{question}</s><assistant>ok</s>" for question in ("<image>a", "b", "<image>c")]
    (folder / "sft.pkl").write_bytes(pickle.dumps([BYTES.encode(text) for text in texts]))
    options = {"image_tags": "{stem}.csv", "image_path": "{tag}.png", "tokens_per_image": 7}
    expected = [text.replace("<image>", "<image>" * 7) for text in texts]
    for first, last in (("red", "blue"), ("blue", "red")):
        (folder / "sft.csv").write_text(f"{first},ignored\r\n\r\n{last}\r\n")
        assert shown(data_of(folder, **options)) == list(zip(expected, [[first], [], [last]], strict=True))
    for rows in (2, 4):
        (folder / "sft.csv").write_text("red\n" * rows)
        with pytest.raises(UserError, match=rf"sft.csv has {rows} rows, but .*sft.pkl has 3 records"):
            data_of(folder, **options).report()


def test_records_with_bad_images_are_counted_and_image_tokens_are_never_labels(folder):
    (folder / "cut.png").write_bytes(png("red")[:50])
    (folder / "script.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n")
    (folder / "huge.png").write_bytes(png("red", (101, 100)))
    names = ["red.png", "cut.png", "script.png", "huge.png", "gone.png", ".", "https://example.invalid/a.png"]
    records = [chat("<image>", images=[name]) for name in names]
    records += [chat("<image><image>", images=["red.png"]), chat("x" * 29 + "<image>", images=["red.png"])]
    options = {"max_image_pixels": 10_000, "max_length": 32, "mask_prompt": False, "max_bad_fraction": 0.5}
    data = data_of(write_jsonl(folder / "a.jsonl", records), **options)
    assert data.report()["dropped"] == {
        "unreadable image": 2,
        "image too large": 1,
        "missing image": 2,
        "image at a URL": 1,
        "wrong number of images": 1,
        "image cut by max_length": 1,
    }
    (batch,) = data.train_dataloader()
    assert IMAGE in batch["input_ids"]
    assert IMAGE not in batch["labels"]


def test_images_are_never_left_out_silently(folder):
    pair = {"prompt": "<image>a", "chosen": "b", "rejected": "c", "image": "red.png"}
    for data, written in ((SFTDataModule, chat("a", images=["red.png"])), (DPODataModule, pair)):
        with pytest.raises(UserError, match=r"a.jsonl:1: this record has images"):
            data(write_jsonl(folder / "a.jsonl", [written]), tokenizer="bytes").report()


def demo_data(folder, **options):
    return data_of(write_jsonl(folder / "demo.jsonl", map(record, range(6))), **options)


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"freeze_language_model": True, "freeze_vision_tower": True}, {"projector"}),
        ({"freeze_language_model": True}, {"projector", "vision_tower"}),
        ({"freeze_vision_tower": True, "lora": True}, {"projector", "language_model"}),
    ],
)
def test_frozen_parts_stay_as_they_are_in_an_export_from_the_checkpoint(tmp_path, options, changed):
    for steps in (1, 3):
        torch.manual_seed(0)
        fitting = trainer(tmp_path, max_steps=steps)
        fitting.fit(SFTModule(model_config=LLAVA, **options, **PLAIN_SGD), demo_data(tmp_path))
        fitting.save_checkpoint(tmp_path / "a.ckpt")
        main(["export", str(tmp_path / "a.ckpt"), str(tmp_path / str(steps))])
    early, late = exported(tmp_path / "1"), exported(tmp_path / "3")
    names = " ".join(name for name in early if not early[name].equal(late[name]))
    assert {part for part in ("projector", "vision_tower", "language_model") if part in names} == changed
    assert AutoProcessor.from_pretrained(tmp_path / "3").image_processor.size["height"] == 32


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ({"model_config": LLAVA}, {"tokens_per_image": 5}, "Check tokens_per_image"),
        ({"model_config": LLAVA | {"image_token_id": 7}}, {}, "image_token_id is 7"),
        ({"model_config": LLAMA}, {}, "llama model, which AutoModelForImageTextToText cannot load"),
        ({"model_config": LLAVA}, {"image_processor_kwargs": {"do_resise": False}}, "Did you mean do_resize"),
        ({"model_config": LLAVA}, {"processor": None, "tokens_per_image": 4}, "there is no processor"),
        ({"model_config": LLAVA, "teacher": "anything"}, {}, "teacher cannot be shown images"),
    ],
)
def test_settings_that_do_not_fit_are_explained(tmp_path, model, data, message):
    with pytest.raises(UserError, match=message):
        trainer(tmp_path, max_steps=1).fit(SFTModule(**model), demo_data(tmp_path, **data))


def in_parts(message):
    pieces = message["content"].partition("<image>")
    parts = [PART if piece == "<image>" else {"type": "text", "text": piece} for piece in pieces if piece]
    return message | {"content": parts}


def plain_step(model, processor, records, folder):
    """One padded batch from the processor, with labels after the last `Assistant:`, and one step of SGD."""
    texts = [processor.apply_chat_template(list(map(in_parts, each["messages"]))) for each in records]
    images = [[Image.open(folder / name).convert("RGB") for name in each.get("images", [])] for each in records]
    batch = processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
    labels = torch.full_like(batch["input_ids"], -100)
    for row, each in enumerate(records):
        answer = processor.tokenizer.encode(f" {each['messages'][-1]['content']}<end_of_utterance>")
        stop = int(batch["attention_mask"][row].sum()) - 1
        labels[row, stop - len(answer) : stop] = torch.tensor(answer)
    loss = model(**batch, labels=labels).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return loss.item()


@pytest.mark.slow
def test_smolvlm_takes_the_step_of_a_plain_forward_on_real_images_and_text(tmp_path, real_data):
    nlvr = real_data / "images" / "nlvr"
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = AutoProcessor.from_pretrained(SMOLVLM, image_seq_len=4, **sizes)
    start, log = SFTModule(model_config=IDEFICS, **PLAIN_SGD), Logged()
    everything = SFTDataModule(nlvr / "conversations.jsonl", processor=processor, max_length=256, batch_tokens=512)
    assert everything.report()["records_kept"] == 200
    trainer(tmp_path, max_steps=3).fit(start, everything)
    start.export(tmp_path / "start")

    records = list(map(json.loads, (nlvr / "conversations.jsonl").read_text().splitlines()[:4]))
    records.insert(2, chat("No picture here.", "true"))
    module = SFTModule(tmp_path / "start", **PLAIN_SGD)
    data = SFTDataModule(write_jsonl(tmp_path / "a.jsonl", records), image_path=f"{nlvr}/{{tag}}")
    trainer(tmp_path, max_steps=1, callbacks=[log]).fit(module, data)
    module.export(tmp_path / "ours")
    plain = AutoModelForImageTextToText.from_pretrained(tmp_path / "start")
    before = copy.deepcopy(plain.model.connector.state_dict())
    assert log.rows[0]["train/loss"] == pytest.approx(plain_step(plain, processor, records, nlvr), abs=1e-5)
    plain.save_pretrained(tmp_path / "plain")
    check_same_weights(exported(tmp_path / "ours"), exported(tmp_path / "plain"))
    assert not any(weight.equal(before[name]) for name, weight in plain.model.connector.state_dict().items())


def test_a_model_with_positions_in_two_dimensions_sets_them_itself(folder):
    """Qwen2-VL, whose template takes only lists of parts, and whose images grow with their size."""
    tokenizer = copy.deepcopy(BYTES)
    tokenizer.add_tokens(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>"], special_tokens=True)
    part = "{{ '<|vision_start|><|image_pad|>' if part.type == 'image' else part.text }}"
    template = (
        "{% for m in messages %}<{{ m.role }}>{% for part in m.content %}" + part + "{% endfor %}</s>{% endfor %}"
    )
    images = Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    processor = Qwen2VLProcessor(images, tokenizer, Qwen2VLVideoProcessor(), chat_template=template)
    rope = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}, "num_key_value_heads": 2}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 4}
    text = {name: value for name, value in LLAMA.items() if name != "model_type"} | rope
    module = SFTModule(
        model_config={"model_type": "qwen2_vl", "text_config": text, "vision_config": vision}, **PLAIN_SGD
    )
    written = chat("a<image>b", images=["red.png"])
    data = data_of(write_jsonl(folder / "a.jsonl", [written]), processor=processor, val=folder / "a.jsonl")
    (found,) = trainer(folder).validate(module, data, verbose=False)
    prompt = processor.apply_chat_template(list(map(in_parts, written["messages"])))
    batch = processor(text=[prompt], images=[Image.open(folder / "red.png")], return_tensors="pt")
    labels = batch["input_ids"].where(torch.arange(batch["input_ids"].shape[1]).flip(0) < 3, -100)
    assert found["val/loss"] == pytest.approx(module.model(**batch, labels=labels).loss.item(), abs=1e-5)


def learn(run, *overrides):
    config = f"--config={shipped_configs() / 'sft_images.yaml'}"
    succeed(["fit", config, f"--trainer.default_root_dir={run}", *overrides], timeout=280)
    return metrics(run)[-1]


def unseen():
    """Questions whose answers are a colour of four or a side of two, so that a blind model gets 3 in 8 right."""
    for each in (record(seed) for seed in range(1001, 1045) if seed % 10):
        picture = base64.b64decode(each["images"][0].partition(",")[2])
        yield each["prompt"], picture, each["completion"]


@pytest.mark.slow
def test_the_shipped_config_learns_to_look_and_its_export_answers(tmp_path, capsys):
    assert learn(tmp_path)["val/mean_token_accuracy"] > 0.99
    ask = pipeline("image-text-to-text", str(tmp_path / "model"), device="cpu")
    right = 0
    for question, picture, answer in unseen():
        options = {"max_new_tokens": 12, "return_full_text": False}
        (reply,) = ask(Image.open(io.BytesIO(picture)), text=f"<user>{question}</s><assistant>", **options)
        right += reply["generated_text"] == answer
    assert right >= 38
    (tmp_path / "a.png").write_bytes(picture)
    main(["generate", str(tmp_path), f"--image={tmp_path / 'a.png'}", f"--prompt={question}", "--temperature=0"])
    assert capsys.readouterr().out.endswith(f"<answer>{answer}</answer>\n")


@pytest.mark.acceptance
def test_smolvlm_learns_what_only_the_image_shows(tmp_path):
    """Its vocabulary is large, so it is asked by its loss: guessing blind costs at least ln 2 for each answer."""
    sizes = {"do_image_splitting": False, "size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    processor = AutoProcessor.from_pretrained(SMOLVLM, image_seq_len=1, **sizes)
    text = LLAMA | {"hidden_size": 64, "initializer_range": 0.1}
    config = IDEFICS | {"text_config": text, "vision_config": TOWER | {"patch_size": 16, "hidden_size": 32}}
    path = write_jsonl(tmp_path / "a.jsonl", [record(seed) for seed in range(600) if seed % 10])
    data = SFTDataModule(path, processor=processor, val_size=40, max_length=64, batch_tokens=160)
    torch.manual_seed(0)
    module = SFTModule(model_config=config, learning_rate=3e-3, schedule="cosine", warmup_steps=10)
    fitting = trainer(tmp_path, max_steps=250, check_val_every_n_epoch=99)
    fitting.fit(module, data)
    (found,) = fitting.validate(module, data, verbose=False)
    assert found["val/mean_token_accuracy"] >= 0.95
    assert 2 * found["val/loss"] < 0.3
