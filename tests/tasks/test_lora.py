"""LoRA against plain peft: its step, its checkpoints, its exports, and the stage after it."""

import sys

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from lightning_llm import PretrainDataModule, PretrainModule, SFTDataModule, SFTModule, UserError
from lightning_llm.cli import main
from lightning_llm.core.module.restoring import restore
from tests.harness.tiny import LLAMA, check_same_weights, documents, exported, trainer, write_jsonl
from tests.tasks.chats import PLAIN_SGD, conversations, new_model, saved_model

IDS = torch.tensor([[*b"any text", 260]])
GROWING = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"


def logits(model):
    return model.eval()(input_ids=IDS).logits.detach()


def fit(folder, model, steps=3, checkpoint=None, template=None, **settings):
    module, run = (
        SFTModule(model, **{"lora": {"r": 2}, "learning_rate": 0.02} | settings),
        trainer(folder, max_steps=steps),
    )
    torch.manual_seed(0)
    if not (path := folder / "chats.jsonl").exists():
        write_jsonl(path, conversations(6))
    run.fit(module, SFTDataModule(path, max_length=128, batch_tokens=128, chat_template=template), ckpt_path=checkpoint)
    run.save_checkpoint(folder / f"{steps}.ckpt")
    return module


def export(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["lightning-llm", "export", *map(str, arguments)])
    main()


def test_a_pretraining_step_equals_that_of_plain_peft(tmp_path):
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    module, plain = PretrainModule(new_model(), lora=config, **PLAIN_SGD), new_model()
    torch.manual_seed(1)
    plain = get_peft_model(plain, config)
    data = PretrainDataModule(write_jsonl(tmp_path / "text.jsonl", texts := documents(1)))
    trainer(tmp_path, max_steps=1).fit(module, data)
    ids = torch.tensor([[*texts[0].encode(), 256]])
    plain(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    check_same_weights(module.model.state_dict(), plain.state_dict())


def test_a_checkpoint_holds_only_the_adapter_and_resumes_exactly(tmp_path):
    base = saved_model(tmp_path / "base")
    unbroken, _ = fit(tmp_path, base, 5), fit(tmp_path, base, 2)
    checkpoint = torch.load(tmp_path / "2.ckpt", weights_only=True)
    assert all("lora_" in name for name in checkpoint["state_dict"])
    assert len(checkpoint["state_dict"]) == len(checkpoint["optimizer_states"][0]["state"]) == 2 * 7
    check_same_weights(fit(tmp_path, base, 5, tmp_path / "2.ckpt").state_dict(), unbroken.state_dict(), 0)
    assert logits(SFTModule.load_from_checkpoint(tmp_path / "5.ckpt").model).equal(logits(unbroken.model))
    with pytest.raises(UserError, match="lora was"):
        fit(tmp_path, base, 5, tmp_path / "2.ckpt", lora={"r": 4})
    saved_model(tmp_path / "base", seed=1)
    with pytest.raises(UserError, match="not those that this checkpoint's adapter was trained on"):
        fit(tmp_path, base, 5, tmp_path / "2.ckpt")


@pytest.mark.parametrize(("template", "tied"), [(None, False), (GROWING, False), (GROWING, True)])
def test_both_exports_give_the_trained_model_to_plain_libraries(tmp_path, monkeypatch, template, tied):
    monkeypatch.chdir(tmp_path)
    saved_model(tmp_path / "base", LLAMA | {"tie_word_embeddings": tied})
    module = fit(tmp_path, "base", template=template)
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    module.export(tmp_path / "direct")
    check_same_weights(module.state_dict(), before, 0)
    monkeypatch.chdir(tmp_path / "direct")
    export(monkeypatch, tmp_path / "3.ckpt", tmp_path / "merged")
    export(monkeypatch, tmp_path / "3.ckpt", tmp_path / "adapter", "--adapter")
    check_same_weights(exported(tmp_path / "merged"), exported(tmp_path / "direct"), 0)
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    assert not torch.allclose(logits(module.model)[..., :267], logits(AutoModelForCausalLM.from_pretrained("../base")))
    for loaded in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        SFTModule(tmp_path / "adapter").model,
        SFTModule(tmp_path / "adapter", lora=True).model,
    ):
        torch.testing.assert_close(logits(loaded), logits(module.model), atol=1e-5, rtol=0)


@pytest.mark.parametrize("lora", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"modules_to_save": ["norm"]}])
def test_other_kinds_of_adapter_reach_transformers_whole(tmp_path, lora):
    module = fit(tmp_path, saved_model(tmp_path / "base"), template=GROWING, lora=lora)
    module.export(folder := tmp_path / "adapter", adapter=True)
    ids = torch.tensor([[1, 267, 2]])
    # transformers 5.17 reads no modules_to_save, whoever wrote the adapter.
    is_read = "use_dora" in lora or transformers.__version__.split(".")[:2] != ["5", "17"]
    for loader in [AutoPeftModelForCausalLM] + [AutoModelForCausalLM] * is_read:
        torch.testing.assert_close(
            loader.from_pretrained(folder)(ids).logits, module.model(ids).logits, atol=1e-5, rtol=0
        )
    torch.testing.assert_close(logits(SFTModule(folder).model), logits(module.model), atol=1e-5, rtol=0)


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_an_adapter_on_one_side_of_a_tie_is_merged_into_that_side_alone(tmp_path, targets):
    base = saved_model(tmp_path / "base", LLAMA | {"tie_word_embeddings": True})
    (module := fit(tmp_path, base, lora={"target_modules": targets})).export(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), logits(module.model), atol=1e-5, rtol=0)


def test_a_new_token_is_trained_where_it_takes_a_spare_row_of_the_model(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base := saved_model(tmp_path / "base"))
    model.resize_token_embeddings(280, mean_resizing=False)
    model.save_pretrained(base)
    module = fit(tmp_path, base, template=GROWING)
    module.export(tmp_path / "merged")
    for table in ("model.embed_tokens.weight", "lm_head.weight"):
        changed = (exported(tmp_path / "merged")[table] != model.state_dict()[table]).any(1)
        assert changed.nonzero().flatten().tolist() == [267]
    assert logits(SFTModule.load_from_checkpoint(tmp_path / "3.ckpt").model).equal(logits(module.model))
    fit(tmp_path, base).export(tmp_path / "adapter", adapter=True)
    with pytest.raises(UserError, match="could not learn them"):
        fit(tmp_path, tmp_path / "adapter", template=GROWING)


def test_an_adapter_trains_on_in_the_next_stage(tmp_path, monkeypatch):
    fit(tmp_path, saved_model(tmp_path / "base")).export(first := tmp_path / "first", adapter=True)
    second = fit(tmp_path, first, 4, lora=True)
    export(monkeypatch, tmp_path / "4.ckpt", tmp_path / "second", "--adapter")
    assert logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "second")).equal(logits(second.model))
    assert all(weight.requires_grad for weight in fit(tmp_path, first, lora=None).parameters())
    with pytest.raises(UserError, match=r"r is 4, but the adapter .* has 2"):
        fit(tmp_path, first, lora={"r": 4})
    with pytest.raises(UserError, match="could not learn them"):
        fit(tmp_path, first, template=GROWING)
    second.export(first)
    assert logits(AutoModelForCausalLM.from_pretrained(first)).allclose(logits(second.model), atol=1e-5)


def test_a_peft_model_is_trained_as_it_is_and_its_checkpoint_says_how_to_export(tmp_path):
    model = get_peft_model(new_model(), LoraConfig(r=2, target_modules=["q_proj"]))
    before = logits(model)
    assert not logits(fit(tmp_path, model, lora=None).model).equal(before)
    assert len(torch.load(tmp_path / "3.ckpt")["state_dict"]) == 2
    with pytest.raises(UserError, match="given as an object"):
        restore(torch.load(tmp_path / "3.ckpt"), trust_remote_code=False)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"alpha": 8}, "Did you mean lora_alpha"),
        ({"target_modules": ["query"]}, "lora: .*query"),
        ({"r": 0}, "lora: .*positive"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights must be"),
        ("yes", "lora takes true"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(lora, message):
    with pytest.raises(UserError, match=message):
        SFTModule(model_config=LLAMA, lora=lora).export("unused")


def test_without_peft_the_message_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(UserError, match=r"lightning-llm\[lora\]"):
        SFTModule(model_config=LLAMA, lora=True)


@pytest.mark.parametrize(
    ("settings", "meant"),
    [
        ({"lora": {"rank": 4}}, "r"),
        ({"lora": {"alpha": 4}}, "lora_alpha"),
        ({"lora": {"dropout": 0.1}}, "lora_dropout"),
        ({"optimizer": {"class_pth": "SGD"}}, "class_path"),
    ],
)
def test_a_setting_under_another_name_is_offered_its_own(settings, meant):
    with pytest.raises(UserError, match=rf"Did you mean {meant}\?"):
        SFTModule(**settings)
