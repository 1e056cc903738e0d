"""The fast path of masked language models, against their own forward pass."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForMaskedLM

from lightning_llm.modeling.packed.model import MaskedLM
from lightning_llm.modeling.packed.segments import pack_padded

SIZES = {"vocab_size": 90, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
PACKED = {
    "bert": {},
    "roberta": {"pad_token_id": 1},
    "xlm-roberta": {"pad_token_id": 1},
    "distilbert": {"hidden_dim": 48},
    "albert": {"embedding_size": 16},
    "electra": {"embedding_size": 16},
    "modernbert": SPECIAL | {"local_attention": 8, "global_attn_every_n_layers": 2},
}
OTHERS = {
    "deberta-v2": {},
    "mpnet": {},
    "convbert": {"embedding_size": 32},
    "mobilebert": {"embedding_size": 16},
    "fnet": {},
}
LENGTHS = [300, 300, 17, 3, 1, 40]


def new_model(kind, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | (PACKED | OTHERS)[kind] | settings, initializer_range=0.1)
    return AutoModelForMaskedLM.from_config(config).eval()


def sequences():
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randint(4, 90, (length,), generator=generator) for length in LENGTHS]
    labels = [torch.where(torch.rand(len(ids), generator=generator) < 0.3, ids.flip(0), -100) for ids in inputs]
    for each in labels:
        each[[0, -1]] = 7
    return inputs, labels


def row(inputs, labels):
    mask = pad_sequence([torch.ones_like(ids) for ids in inputs], batch_first=True)
    return pack_padded(pad_sequence(inputs, batch_first=True), mask, pad_sequence(labels, batch_first=True))


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def check_equals_own_forward(model, **options):
    reference, (inputs, labels) = copy.deepcopy(model), sequences()
    fast = MaskedLM(model, **options)
    total, targets, _, correct, *_ = fast.loss(row(inputs, labels), count_correct=True)
    (total / targets).backward()
    outputs = [reference(input_ids=ids[None], labels=own[None]) for ids, own in zip(inputs, labels, strict=True)]
    counts = [(own != -100).sum() for own in labels]
    expected = sum(output.loss * count for output, count in zip(outputs, counts, strict=True)) / sum(counts)
    expected.backward()
    torch.testing.assert_close(total / targets, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients(model), gradients(reference), atol=1e-5, rtol=1e-5)
    assert correct == sum(
        (output.logits[0].argmax(1) == own).sum() for output, own in zip(outputs, labels, strict=True)
    )
    return fast


@pytest.mark.parametrize("kind", PACKED)
def test_packed_loss_and_gradients_equal_the_models_own(kind):
    assert check_equals_own_forward(new_model(kind)).fallback is None


@pytest.mark.parametrize("local_attention", [2, 128, 250, 1024])
def test_local_attention_of_any_width_equals_the_models_own(local_attention):
    assert check_equals_own_forward(new_model("modernbert", local_attention=local_attention)).fallback is None


@pytest.mark.parametrize("kind", OTHERS)
def test_any_other_model_is_right_too(kind):
    check_equals_own_forward(new_model(kind))


@pytest.mark.parametrize("kind", ["roberta", "mpnet"])
def test_offset_positions_are_kept_where_rounding_would_hide_a_wrong_offset(kind):
    """As in a trained model, the logits are mostly their bias."""
    model, read = new_model(kind).bfloat16(), []
    torch.nn.init.constant_(model.get_output_embeddings().bias, -20)
    fast = MaskedLM(model)
    model.base_model.embeddings.position_embeddings.register_forward_pre_hook(lambda _, args: read.append(args[0]))
    ids = torch.tensor([5, 6, 7])
    fast.loss(row([ids], [ids]))
    assert read[0].tolist() == [[2, 3, 4]]


def test_gradient_checkpointing_changes_nothing():
    model = new_model("modernbert").train()
    model.activation_checkpointing_enable({"use_reentrant": False})
    check_equals_own_forward(model)


def test_the_head_never_makes_logits_for_a_whole_row():
    model, seen = new_model("bert"), []
    fast = MaskedLM(model)
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: seen.append(logits.numel()))
    model.cls.predictions.transform.register_forward_hook(lambda _, __, states: seen.append(states.shape[1]))
    result = fast.loss(row(*sequences()))
    assert seen == [result.targets, 0]


def test_a_batch_without_a_label_gives_zero_and_a_gradient_for_every_weight():
    model = new_model("bert")
    inputs, _ = sequences()
    total = MaskedLM(model).loss(row(inputs[2:3], [torch.full((17,), -100)])).total
    total.backward()
    assert total == 0
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.parameters())


@pytest.mark.cuda
def test_the_gpu_kernel_gives_the_loss_of_the_cpu():
    model, packed = new_model("modernbert"), row(*sequences())
    expected = MaskedLM(model).loss(packed).total
    fast = MaskedLM(model.cuda())
    with torch.autocast("cuda", torch.bfloat16):
        found = fast.loss((*(tensor.cuda() for tensor in packed[:3]), packed[3])).total
    assert fast.route.kernels
    torch.testing.assert_close(found.cpu(), expected, atol=0, rtol=0.02)
