"""The stock templates of image-text models, and such a model from one stage to the next."""

import copy
import os
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from PIL import Image
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoProcessor,
    Gemma3ImageProcessor,
    Gemma3Processor,
    Idefics3ImageProcessor,
    Idefics3Processor,
    LlavaProcessor,
    SiglipImageProcessor,
)

from lightning_llm import SFTDataModule, SFTModule, UserError
from lightning_llm.cli import main
from lightning_llm.cli.init import shipped_configs
from lightning_llm.demos.images import record
from lightning_llm.images.processing import Images
from lightning_llm.modeling.generation import replies as generation
from tests.harness.launch import succeed
from tests.harness.tiny import check_same_weights, exported, sequences_of, trainer, write_jsonl
from tests.tasks import test_images
from tests.tasks.chats import BYTES, PLAIN_SGD
from tests.tasks.pictures import IDEFICS, LLAVA
from tests.tasks.test_images import IMAGE, PART, data_of, demo_data, shown

folder = test_images.folder

SIZE = {"height": 32, "width": 32}
# As LLaVA 1.5 writes a turn: its images first, a space after each text, and neither a BOS nor an end token.
SPACED = (
    "{% for m in messages %}{% if m.role != 'system' %}{{ m.role.upper() }}: {% endif %}"
    "{% for p in m.content if p.type == 'image' %}<image>\n{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}{{ p.text }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def stock(name):
    if find_spec("trl") is None:
        pytest.skip("TRL is not installed")
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def with_bos(*tokens):
    tokenizer = copy.deepcopy(BYTES)
    tokenizer.add_special_tokens({"bos_token": "<bos>", "extra_special_tokens": list(tokens)})
    specials = [("<bos>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A", special_tokens=specials)
    return tokenizer


def llava(template):
    return LlavaProcessor(SiglipImageProcessor(size=SIZE), with_bos(), patch_size=16, chat_template=template)


def gemma():
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = with_bos("<start_of_turn>", "<end_of_turn>", *tokens.values())
    tokenizer._set_model_specific_special_tokens(tokens)
    return Gemma3Processor(Gemma3ImageProcessor(size=SIZE), tokenizer, stock("gemma3"), image_seq_length=4)


def smolvlm():
    images = Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    return Idefics3Processor(images, with_bos("<global-img>"), image_seq_len=4, chat_template=stock("idefics3"))


def said(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


@pytest.mark.parametrize("build", [lambda: llava(SPACED), lambda: llava(stock("llava_next")), gemma, smolvlm])
def test_a_long_conversation_has_the_processors_own_ids_and_only_answers_are_labels(folder, build):
    processor, red, blue = build(), *(PART | {"path": str(folder / f"{name}.png")} for name in ("red", "blue"))
    questions = [["q"], ["q\n", red], [blue, "\nq"], ["q ", red, " q", blue], [red, ""], [red, blue, "q"]]
    messages = [said("system", "rules")]
    for number, parts in enumerate(questions):
        messages += [said("user", *parts), said("assistant", str(number))]
    data = data_of(write_jsonl(folder / "a.jsonl", [{"messages": messages}]), processor=processor, max_length=4096)
    (batch,) = data.train_dataloader()
    # LLaVA 1.5's template has no token to end an answer.
    for answer in messages[2::2] if processor.chat_template == SPACED else ():
        answer["content"][0]["text"] += processor.tokenizer.eos_token
    theirs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    assert sequences_of(batch) == theirs["input_ids"].tolist()
    assert batch["images"][0]["pixel_values"].equal(theirs["pixel_values"])
    labels = batch["labels"][batch["labels"] != -100]
    assert "".join(processor.tokenizer.decode(labels, skip_special_tokens=True).split()) == "012345"


def test_the_spare_image_is_one_view_though_real_ones_are_split():
    images = Images(smolvlm())
    assert images.blank["pixel_values"].shape[1] == 1
    assert images.ids_of(Image.new("RGB", (64, 64))).count(IMAGE) == 5 * 4


def test_prompts_are_written_as_the_export_was_trained(folder, monkeypatch):
    prompts = []
    monkeypatch.setattr(generation, "complete", lambda model, tokenizer, ids, **_: prompts.append(ids) or "")
    cortex = {"chat_template": "cortex", "tokens_per_image": 4, "image_processor_kwargs": {"do_image_splitting": False}}
    data = demo_data(folder, processor=smolvlm(), **cortex)
    module = SFTModule(model_config=IDEFICS, sample_prompts=["a"], **PLAIN_SGD)
    trainer(folder, max_steps=1).fit(module, data)
    module.export(folder / "model")
    module.samples()
    main(["generate", str(folder), "--prompt=a"])
    main(["generate", str(folder), "--prompt=a", f"--image={folder / 'red.png'}"])
    expected = [f"<bos><user>{'<image>' * count}a</s><assistant>" for count in (0, 0, 4)]
    assert list(map(module.tokenizer.decode, prompts)) == expected


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    run = tmp_path_factory.mktemp("start")
    fitting = trainer(run, max_steps=1)
    fitting.fit(SFTModule(model_config=LLAVA, freeze_vision_tower=True, **PLAIN_SGD), demo_data(run))
    fitting.save_checkpoint(run / "a.ckpt")
    SFTModule.load_from_checkpoint(run / "a.ckpt").export(run / "model")
    return run


def test_a_resume_with_other_parts_frozen_is_refused_by_name(start, tmp_path):
    module = SFTModule(model_config=LLAVA, **PLAIN_SGD)
    with pytest.raises(UserError, match="freeze_vision_tower was True and is now False"):
        trainer(tmp_path, max_steps=2).fit(module, demo_data(tmp_path), ckpt_path=start / "a.ckpt")


def test_an_adapter_without_a_processor_has_its_bases(start, tmp_path):
    module = SFTModule(start / "model", lora=True)
    trainer(tmp_path, max_steps=1).fit(module, SFTDataModule(start / "demo.jsonl"))
    module.export(tmp_path / "adapter", adapter=True)
    (tmp_path / "adapter" / "processor_config.json").unlink()
    data = SFTDataModule(start / "demo.jsonl", shuffle=False)
    trainer(tmp_path, max_steps=1).fit(SFTModule(tmp_path / "adapter", lora=True), data)
    assert shown(data) == shown(demo_data(tmp_path, max_length=1024))


def fit_on_text(start, run, **settings):
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8) + number) for number in range(4)]
    module = SFTModule(start / "model", **PLAIN_SGD)
    loader = torch.utils.data.DataLoader(rows)
    # Lightning's own sampler would shuffle the rows.
    if "strategy" in settings:
        share = torch.utils.data.DistributedSampler(rows, 2, int(os.environ["LOCAL_RANK"]), shuffle=False)
        loader = torch.utils.data.DataLoader(rows, sampler=share)
    trainer(run, max_steps=2, **settings).fit(module, loader)
    module.export(run / "model")


def test_a_loader_of_text_leaves_the_processor_in_the_export(start, tmp_path):
    fit_on_text(start, tmp_path)
    assert AutoProcessor.from_pretrained(tmp_path / "model").image_processor.size["height"] == 32


def test_the_models_own_processor_comes_from_the_models_revision(start, tmp_path, monkeypatch):
    asked, load = [], AutoProcessor.from_pretrained
    monkeypatch.setattr(AutoProcessor, "from_pretrained", lambda name, **options: asked.append(options) or load(name))
    module = SFTModule(start / "model", model_kwargs={"revision": "v2"})
    trainer(tmp_path, max_steps=1).fit(module, SFTDataModule(start / "demo.jsonl"))
    assert [options["revision"] for options in asked] == ["v2"]


@pytest.mark.slow
def test_a_loader_of_text_takes_the_same_steps_on_two_ranks(start, tmp_path):
    succeed(partial(fit_on_text, start, tmp_path / "two", devices=2, strategy="ddp"), 2)
    fit_on_text(start, tmp_path / "one", accumulate_grad_batches=2)
    ours, before = exported(tmp_path / "two" / "model"), exported(start / "model")
    check_same_weights(ours, exported(tmp_path / "one" / "model"))
    assert any(not ours[name].equal(before[name]) for name in before)


@pytest.mark.slow
def test_a_tower_with_unused_weights_takes_the_same_steps_on_two_ranks(tmp_path):
    given = ["fit", f"--config={shipped_configs() / 'sft_images.yaml'}", "--trainer.max_steps=2", "--data.val_size=2"]
    given += ["--model.optimizer=torch.optim.SGD", "--model.learning_rate=0.1"]
    given += [f"--data.train={write_jsonl(tmp_path / 'a.jsonl', map(record, range(16)))}"]
    succeed([*given, f"--trainer.default_root_dir={tmp_path / 'one'}"])
    for strategy in ("ddp", "deepspeed_stage_2"):
        succeed([*given, f"--trainer.default_root_dir={tmp_path / strategy}", f"--trainer.strategy={strategy}"], 2)
        check_same_weights(exported(tmp_path / strategy / "model"), exported(tmp_path / "one" / "model"))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(UserError, match=r"lightning-llm\[images\]"):
        demo_data(tmp_path).report()
