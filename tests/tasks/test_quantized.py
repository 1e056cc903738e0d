"""QLoRA against LoRA on a base that transformers has rounded: its step, its checkpoints and its exports."""

import json
import math
import sys

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

import lightning_llm
from lightning_llm import SFTModule, UserError
from lightning_llm.modeling.loading import merging
from lightning_llm.modeling.loading.quantization import quantization_of
from tests.harness.tasks import task_config
from tests.harness.tiny import LLAMA, WITH_DROPOUT, check_same_weights, exported, trainer
from tests.tasks.chats import BYTES, MIXTRAL, PLAIN_SGD, Logged, new_model, saved_model
from tests.tasks.test_lora import GROWING, export, fit, logits

WIDE = LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
SETTINGS = {"4bit": NF4, "8bit": {"load_in_8bit": True}}


def by_transformers(folder, kind):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**SETTINGS[kind]))


def rounded_by_transformers(folder, kind):
    """A plain model with the weights that transformers' own quantised one stands for."""
    plain = AutoModelForCausalLM.from_pretrained(folder)
    for name, weight in by_transformers(folder, kind).named_parameters():
        if not weight.is_floating_point():
            whole = (
                dequantize_4bit(weight, weight.quant_state) if kind == "4bit" else weight * weight.SCB[:, None] / 127
            )
            is_transposed = isinstance(plain.get_submodule(name.removesuffix(".weight")), Conv1D)
            plain.get_parameter(name).data = whole.T.contiguous() if is_transposed else whole
    return plain


def check_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(logits(found), logits(expected), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("kind", "tolerance"), [("4bit", 1e-5), ("8bit", 2e-2)])
def test_it_takes_the_steps_of_lora_on_the_rounded_weights(kind, tolerance, tmp_path, capsys):
    """transformers rounds to float16 before it rounds to 8 bits, which moves a few weights by one place."""
    base = saved_model(tmp_path / "base", WIDE)
    ours = fit(tmp_path, base, quantize=kind, **PLAIN_SGD)
    theirs = fit(tmp_path, rounded_by_transformers(base, kind), tokenizer=BYTES, **PLAIN_SGD)
    assert ours.packed.path().fallback is None
    assert quantization_of(ours.model) == kind
    ours_trained, theirs_trained = ({n: w for n, w in m.named_parameters() if w.requires_grad} for m in (ours, theirs))
    check_same_weights(ours_trained, theirs_trained, tolerance)
    assert not torch.allclose(logits(ours.model), logits(fit(tmp_path, base, **PLAIN_SGD).model), atol=1e-3)


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_checkpoint_holds_only_the_adapter_and_resumes_exactly(kind, tmp_path):
    base = saved_model(tmp_path / "base", WIDE)
    unbroken, _ = fit(tmp_path, base, 4, quantize=kind), fit(tmp_path, base, 2, quantize=kind)
    assert all("lora_" in name for name in torch.load(tmp_path / "2.ckpt", weights_only=True)["state_dict"])
    torch.manual_seed(7)
    assert logits(fit(tmp_path, base, 4, tmp_path / "2.ckpt", quantize=kind).model).equal(logits(unbroken.model))
    assert logits(SFTModule.load_from_checkpoint(tmp_path / "4.ckpt").model).equal(logits(unbroken.model))
    with pytest.raises(UserError, match=f"quantize was {kind} and is now None"):
        fit(tmp_path, base, 4, tmp_path / "2.ckpt")
    saved_model(tmp_path / "base", WIDE, seed=1)
    with pytest.raises(UserError, match="not those that this checkpoint's adapter was trained on"):
        fit(tmp_path, base, 4, tmp_path / "2.ckpt", quantize=kind)


def test_a_drawn_base_is_drawn_and_rounded_again_on_a_resume(tmp_path):
    def run(seed, steps, checkpoint=None):
        module = SFTModule(model_config=WIDE, quantize="4bit", learning_rate=0.02)
        torch.manual_seed(seed)
        (fitter := trainer(tmp_path, max_steps=steps)).fit(
            module, data_of("sft with lora", tmp_path), ckpt_path=checkpoint
        )
        fitter.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return logits(module.model)

    unbroken, _ = run(0, 2), run(0, 1)
    assert run(1, 2, tmp_path / "1.ckpt").equal(unbroken)


@pytest.mark.parametrize(
    ("kind", "config", "settings"),
    [
        ("4bit", WIDE, {}),
        ("8bit", WIDE, {"lora": {"r": 2, "use_dora": True}}),
        ("4bit", WIDE | {"tie_word_embeddings": True}, {"template": GROWING}),
        ("4bit", WIDE, {"lora": {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["down_proj"]}}),
        ("4bit", WIDE | {"tie_word_embeddings": True}, {"lora": {"target_modules": ["q_proj", "lm_head"]}}),
        ("8bit", WITH_DROPOUT | {"n_layer": 2}, {}),
        ("4bit", MIXTRAL | {"num_hidden_layers": 2}, {}),
    ],
    ids=["plain", "dora", "new rows", "head", "tied head", "gpt2", "experts"],
)
def test_the_merged_export_is_the_trained_model_written_in_shards(kind, config, settings, tmp_path, monkeypatch):
    module = fit(tmp_path, saved_model(tmp_path / "base", config), quantize=kind, **settings)
    before = logits(module.model)
    assert module.packed.path().fallback is None
    module.export(tmp_path / "whole")
    monkeypatch.setattr(merging, "SHARD_SIZE", 1)
    export(monkeypatch, tmp_path / "3.ckpt", tmp_path / "shards")
    assert len(list((tmp_path / "shards").glob("model-*.safetensors"))) == 3
    assert logits(module.model).equal(before)
    assert exported(tmp_path / "whole").keys() >= exported(tmp_path / "base").keys()
    for folder in ("whole", "shards"):
        loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(report.values())
        assert {weight.dtype for weight in loaded.parameters()} == {torch.float32}
        check_close(loaded, module.model, 1e-4)


def test_an_adapter_finds_its_base_rounded_as_it_was(tmp_path):
    module = fit(tmp_path, base := saved_model(tmp_path / "base", WIDE), quantize="4bit")
    module.export(adapter := tmp_path / "adapter", adapter=True)
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == base
    theirs = AutoPeftModelForCausalLM.from_pretrained(adapter, quantization_config=BitsAndBytesConfig(**NF4))
    check_close(theirs.train(), module.model.train(), 0.2)
    merged, going_on = SFTModule(adapter).model, SFTModule(adapter, lora=True).model
    assert (quantization_of(merged), quantization_of(going_on)) == (None, "4bit")
    assert all(weight.requires_grad for weight in merged.parameters())
    check_close(merged, module.model, 1e-4)
    check_close(going_on, module.model)


@pytest.mark.parametrize("given", ["a folder", "an object", "a peft model", "model_kwargs"])
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_model_that_is_already_quantised_trains_and_exports(kind, given, tmp_path, monkeypatch):
    base, settings = saved_model(tmp_path / "base", WIDE), {}
    model = by_transformers(base, kind)
    if given == "a folder":
        model.save_pretrained(tmp_path / "small")
        BYTES.save_pretrained(model := tmp_path / "small")
    elif given == "a peft model":
        model, settings = get_peft_model(model, LoraConfig(target_modules="all-linear")), {"lora": None}
    elif given == "model_kwargs":
        model, settings = base, {"model_kwargs": {"quantization_config": SETTINGS[kind]}}
    module = fit(tmp_path, model, **settings)
    assert module.packed.path().fallback is None
    assert quantization_of(module.model) == kind
    assert not torch.allclose(logits(module.model), logits(rounded_by_transformers(base, kind)), atol=0.01)
    if isinstance(model, torch.nn.Module):
        module.export(tmp_path / "merged")
    else:
        export(monkeypatch, tmp_path / "3.ckpt", tmp_path / "merged")
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()
    check_close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), module.model, 1e-4)


def built(section):
    return getattr(lightning_llm, section["class_path"].rpartition(".")[2])(**section["init_args"])


def data_of(task, folder):
    return built(task_config(task, folder)["data"])


@pytest.mark.parametrize("task", ["experts", "hybrid", "fallback", "images", "distillation", "dpo", "grpo", "masked"])
def test_every_language_task_learns_on_a_quantised_base_and_reference(task, tmp_path):
    config = task_config(
        task, tmp_path, quantize="4bit", **{"freeze_language_model": False} if task == "images" else {}
    )
    module, data = built(config["model"]), built(config["data"])
    trainer(tmp_path, max_steps=2, callbacks=[logged := Logged()], limit_val_batches=1).fit(module, data)
    assert [quantization_of(owner.model) for owner in module.model_owners()] == ["4bit"] * len(module.model_owners())
    assert len(module.model_owners()) == 1 + (task in ("distillation", "dpo", "grpo"))
    assert (module.packed.path().fallback is None) == (task != "fallback")
    assert logged.rows[-1]["train/grad_norm"] > 0
    if task == "dpo":
        first = next(row for row in logged.rows if row)
        assert first["train/loss"] == pytest.approx(math.log(2), abs=1e-6)
        packed = [{w.data_ptr() for w in o.model.parameters() if w.dtype == torch.uint8} for o in module.model_owners()]
        assert packed[0] == packed[1]


def test_mixed_precision_keeps_the_frozen_weights_in_bfloat16(tmp_path, monkeypatch):
    module = SFTModule(saved_model(tmp_path / "base", WIDE), quantize="4bit", learning_rate=0.02)
    (fitter := trainer(tmp_path, max_steps=2, precision="bf16-mixed")).fit(module, data_of("sft with lora", tmp_path))
    kinds = {(weight.requires_grad, weight.dtype) for weight in module.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16), (False, torch.uint8)}
    fitter.save_checkpoint(tmp_path / "2.ckpt")
    module.export(tmp_path / "direct")
    export(monkeypatch, tmp_path / "2.ckpt", tmp_path / "merged")
    check_same_weights(exported(tmp_path / "merged"), exported(tmp_path / "direct"), 0)


def test_what_cannot_train_is_refused_by_name(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="Did you mean 4bit"):
        SFTModule(new_model(), quantize="4bits")
    with pytest.raises(UserError, match="lora is off"):
        SFTModule(new_model(), quantize="4bit", lora=False)
    base = saved_model(tmp_path / "base", WIDE)
    with pytest.raises(UserError, match="only an adapter can train"):
        fit(tmp_path, by_transformers(base, "4bit"), lora=None)
    with pytest.raises(UserError, match="already in 4bit"):
        fit(tmp_path, by_transformers(base, "4bit"), quantize="8bit")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    for settings in ({"quantize": "4bit"}, {"optimizer": "adamw_8bit"}):
        with pytest.raises(UserError, match=r"lightning-llm\[quantize\]"):
            fit(tmp_path, base, **settings)


@pytest.mark.acceptance
@pytest.mark.parametrize("task", ["SFT", "DPO"])
def test_a_real_model_learns_in_four_bits_resumes_exactly_and_answers_the_same_when_merged(task, tmp_path):
    animals = ["cat", "dog", "fox", "owl", "bee", "ant", "cow", "elk", "eel", "hen", "pig", "rat"]
    asked = [[{"role": "user", "content": f"What is a {animal}?"}] for animal in animals]
    good, bad = ([{"role": "assistant", "content": text}] for text in ("Arr, a fine beast!", "It is an animal."))
    sides = {"completion": good} if task == "SFT" else {"chosen": good, "rejected": bad}
    name, records = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"prompt": prompt} | sides for prompt in asked]

    def train(steps, checkpoint=None):
        torch.manual_seed(0)
        module = getattr(lightning_llm, f"{task}Module")(name, quantize="4bit", learning_rate=1e-3)
        data = getattr(lightning_llm, f"{task}DataModule")(records, max_length=64, batch_tokens=128)
        fitting = trainer(tmp_path, max_steps=steps, callbacks=[logged := Logged()], enable_checkpointing=False)
        fitting.fit(module, data, ckpt_path=checkpoint)
        fitting.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module, [row["train/loss"] for row in logged.rows]

    def answers(model):
        prompts = [
            AutoTokenizer.from_pretrained(name).apply_chat_template(each, add_generation_prompt=True)
            for each in asked[:3]
        ]
        ids = (torch.tensor([prompt["input_ids"]]) for prompt in prompts)
        return [model.eval().generate(input_ids=each, max_new_tokens=8, do_sample=False).tolist() for each in ids]

    (unbroken, losses), _ = train(4), train(2)
    print(task, losses)
    assert losses[-1] < losses[0] / 1.5
    resumed, _ = train(4, tmp_path / "2.ckpt")
    trained = [{key: w for key, w in each.named_parameters() if w.requires_grad} for each in (resumed, unbroken)]
    check_same_weights(*trained, 0)
    resumed.export(tmp_path / "merged")
    assert answers(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")) == answers(resumed.model)
