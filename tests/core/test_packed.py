"""`self.packed` and `self.reference` give what a model gives for each sequence alone."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from lightning_llm import MLMModule, PretrainDataModule, PretrainModule, SFTDataModule, TaskModule, UserError
from lightning_llm.text.packed import pack_row
from tests.harness.tasks import BERT, BLOOM, CONVOLVING
from tests.harness.tiny import LLAMA, WITH_DROPOUT, documents, trainer, write_jsonl
from tests.tasks.chats import BYTES, MIXTRAL, conversations, new_model, saved_model

LENGTHS = [7, 3, 12, 7]
IDS = [torch.randint(256, (length,), generator=torch.Generator().manual_seed(n)) for n, length in enumerate(LENGTHS)]
LABELS = [ids.where(torch.arange(len(ids)) >= 2, -100) for ids in IDS]
CAPPED = LLAMA | {"model_type": "gemma2", "head_dim": 8, "num_key_value_heads": 2, "final_logit_softcapping": 2.0}
DECODERS = {"llama": LLAMA, "bloom": BLOOM, "capped": CAPPED, "hybrid": CONVOLVING}
each_decoder = pytest.mark.parametrize("config", DECODERS.values(), ids=DECODERS)


def packed_batch():
    return pack_row([ids.numpy() for ids in IDS], [labels.numpy() for labels in LABELS])


def padded_batch():
    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")

    mask = padded([torch.ones_like(ids) for ids in IDS], 0)
    return {"input_ids": padded(IDS, 0), "labels": padded(LABELS, -100), "attention_mask": mask}


def module_of(model, kind=TaskModule, **attributes):
    return type("Task", (kind,), attributes)(model, tokenizer="bytes")


def other_model(auto_class, config):
    torch.manual_seed(0)
    return auto_class.from_config(AutoConfig.for_model(**config | {"vocab_size": len(BYTES)})).eval()


def token_losses(model, **options):
    logits = (model(ids[None]).logits[0, :-1] for ids in IDS)
    pairs = zip(logits, LABELS, strict=True)
    return [functional.cross_entropy(each, labels[1:], reduction="none", **options) for each, labels in pairs]


def check_same_step(model, found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    weights, slopes = list(model.parameters()), torch.linspace(-1, 2, found.numel()).view(found.shape)
    gradients = (torch.autograd.grad(each, weights, slopes, materialize_grads=True) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-4)


@each_decoder
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("batch", [packed_batch, padded_batch])
def test_a_weight_for_each_sequence_multiplies_its_loss(config, smoothing, batch):
    model, weights = new_model(config), torch.tensor([0.5, -1.0, 3.0, 0.0])
    found = module_of(model).packed.loss(batch(), weights=weights, label_smoothing=smoothing)
    losses = token_losses(model, label_smoothing=smoothing)
    check_same_step(model, found, sum(weight * each.sum() for weight, each in zip(weights, losses, strict=True)))


@pytest.mark.parametrize("config", [LLAMA, BLOOM], ids=["llama", "bloom"])
@pytest.mark.parametrize("batch", [packed_batch, padded_batch])
def test_a_weight_for_each_token_lies_at_its_label(config, batch):
    model, given = new_model(config), batch()
    found = module_of(model).packed.loss(given, weights=given["input_ids"] / 100)
    expected = sum((ids[1:] / 100 * each).sum() for ids, each in zip(IDS, token_losses(model), strict=True))
    check_same_step(model, found, expected)


@pytest.mark.parametrize("own_head", [False, True])
def test_weights_smoothing_and_a_teacher_work_together(own_head, tmp_path, monkeypatch):
    if own_head:
        monkeypatch.setattr("lightning_llm.modeling.packed.probe._Probe._check_fused", lambda _: 1 / 0)
    model, teacher, weights = new_model(), new_model(BLOOM, seed=1), torch.tensor([0.5, 1.0, 3.0, 2.0])
    module = module_of(model)
    module.use_reference(saved_model(tmp_path, BLOOM, seed=1), is_teacher=True)
    options = {"teacher": module.reference, "distillation_weight": 0.3, "temperature": 2.0}
    found = module.packed.loss(packed_batch(), weights=weights, label_smoothing=0.1, **options)
    expected = 0
    for ids, weight, hard in zip(IDS, weights, token_losses(model, label_smoothing=0.1), strict=True):
        ours, theirs = ((each(ids[None]).logits[0, 1:-1] / 2).log_softmax(1) for each in (model, teacher))
        soft = functional.kl_div(ours, theirs.detach(), reduction="sum", log_target=True)
        expected += weight * (0.7 * hard.sum() + 0.3 * 4 * soft)
    check_same_step(model, found, expected)


@pytest.mark.parametrize(
    ("weights", "complaint"),
    [
        (torch.ones(3), "3 weights, but the batch has 4 sequences and 29 tokens"),
        (torch.ones(4).requires_grad_(), "Detach"),
    ],
)
def test_weights_that_cannot_be_meant_are_refused(weights, complaint):
    with pytest.raises(UserError, match=complaint):
        module_of(new_model()).packed.loss(packed_batch(), weights=weights)


@each_decoder
def test_log_probs_come_in_the_order_of_the_labels(config):
    model = new_model(config)
    found = module_of(model).packed.log_probs(packed_batch(), temperature=0.5)
    expected = [(model(ids[None]).logits[0, 1:-1] * 2).log_softmax(1).gather(1, ids[2:, None])[:, 0] for ids in IDS]
    assert found.counts.tolist() == [length - 2 for length in LENGTHS]
    torch.testing.assert_close(found.of_labels, torch.cat(expected))
    check_same_step(model, found.of_sequences, torch.stack([each.sum() for each in expected]))


def test_a_masked_models_log_probs_are_of_each_positions_own_label():
    model = other_model(AutoModelForMaskedLM, BERT)
    found = module_of(model, MLMModule).packed.log_probs(packed_batch())
    expected = [model(ids[None]).logits[0, 2:].log_softmax(1).gather(1, ids[2:, None]).sum() for ids in IDS]
    check_same_step(model, found.of_sequences, torch.stack(expected))


@pytest.mark.parametrize("auto_class", [None, AutoModel, AutoModelForSequenceClassification])
@pytest.mark.parametrize("config", [LLAMA, BLOOM, WITH_DROPOUT, BERT], ids=["llama", "bloom", "gpt2", "bert"])
def test_hidden_states_are_those_of_each_sequence_alone_under_any_head(auto_class, config):
    auto_class = auto_class or (AutoModelForMaskedLM if config is BERT else TaskModule.auto_class)
    model = other_model(auto_class, config)
    module = module_of(model, auto_class=auto_class)
    found = module.packed.hidden_states(packed_batch())
    expected = [model.base_model(ids[None]).last_hidden_state[0] for ids in IDS]
    assert module.packed.path(states=True).route.packed == (config is not BLOOM)
    for pooling, pool in {"last": lambda x: x[-1], "first": lambda x: x[0], "mean": lambda x: x.mean(0)}.items():
        torch.testing.assert_close(found.pooled(pooling), torch.stack(list(map(pool, expected))))
    check_same_step(model, found.of_tokens, torch.cat(expected))


def test_a_shared_prompt_is_computed_once_and_its_states_go_to_both_answers():
    model, sides = new_model(), [np.array([5, 6, 7, 8, 9]), np.array([5, 6, 7, 1])]
    module, computed = module_of(model, disable_dropout=True), []
    module.packed.path(states=True)
    with model.get_input_embeddings().register_forward_hook(lambda _, given, __: computed.append(given[0].numel())):
        found = module.packed.hidden_states(pack_row(sides) | {"shared": [0, 3]})
    assert computed == [6]
    expected = torch.cat([model.base_model(torch.tensor(ids)[None]).last_hidden_state[0] for ids in sides])
    check_same_step(model, found.of_tokens, expected)


def test_a_model_without_a_language_head_has_no_loss_of_labels():
    auto_class = AutoModelForSequenceClassification
    with pytest.raises(UserError, match=r"LlamaForSequenceClassification predicts no tokens.*hidden_states"):
        module_of(other_model(auto_class, LLAMA), auto_class=auto_class).packed.loss(packed_batch())


@pytest.mark.parametrize("config", [WITH_DROPOUT, MIXTRAL], ids=["dropout", "experts"])
def test_the_reference_is_the_model_before_training_and_has_no_gradient(config):
    module = module_of(new_model(config).train())
    with pytest.raises(UserError, match=r"Task has no reference. Call use_reference\(\)"):
        module.reference.loss(packed_batch())
    module.use_reference()
    before = module.reference.log_probs(packed_batch()).of_labels
    torch.testing.assert_close(module.packed.log_probs(packed_batch()).of_labels, before)
    module.model.get_input_embeddings().weight.data.mul_(2)
    assert module.reference.log_probs(packed_batch()).of_labels.equal(before)
    assert not module.reference.hidden_states(packed_batch()).of_tokens.requires_grad
    assert not module.reference.loss(packed_batch()).requires_grad
    assert all(name.startswith("model.") for name in module.state_dict())


def test_a_weight_that_an_adapter_would_be_saved_without_may_not_train(tmp_path):
    class Norms(TaskModule):
        def freeze_weights(self, model):
            model.get_base_model().model.norm.requires_grad_(True)

    with pytest.raises(UserError, match=r"saved without .*norm\.weight.*modules_to_save"):
        _ = Norms(saved_model(tmp_path), lora=True).model


def test_an_adapters_checkpoint_is_rebuilt_with_the_settings_of_its_config(tmp_path):
    settings = {"model_kwargs": {"num_labels": 1, "rms_norm_eps": 0.5}, "lora": {"modules_to_save": ["score"]}}
    module, run = Scorer(saved_model(tmp_path / "base"), **settings), trainer(tmp_path, max_steps=2)
    run.fit(module, PretrainDataModule(write_jsonl(tmp_path / "t.jsonl", documents(4)), max_length=16, batch_tokens=32))
    run.save_checkpoint(tmp_path / "a.ckpt")
    loaded = Scorer.load_from_checkpoint(tmp_path / "a.ckpt")
    assert loaded.compute_loss(packed_batch()) == module.compute_loss(packed_batch())


class Scorer(TaskModule):
    auto_class = AutoModelForSequenceClassification

    def compute_loss(self, batch):
        return {"loss": (self.model.score(self.packed.hidden_states(batch).pooled()) - 1).square().sum()}


def test_only_training_on_conversations_makes_a_chat_model(tmp_path):
    path = write_jsonl(tmp_path / "c.jsonl", conversations(2))
    module, data = PretrainModule(new_model()), SFTDataModule(path, val=path, tokenizer="bytes")
    for call, is_chat in (("validate", False), ("fit", True)):
        getattr(trainer(tmp_path, max_steps=1), call)(module, data)
        module.export(tmp_path / call)
        assert json.loads((tmp_path / call / "lightning_llm.json").read_bytes())["chat"] == is_chat
