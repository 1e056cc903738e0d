"""What `compat/peft.py` relies on."""

import torch
from peft import LoraConfig, get_peft_model

from lightning_llm.compat.peft import is_plain_lora, lora_factors, merging_override, trains_rows
from lightning_llm.modeling.state import overridden


def test_peft_looks_up_trained_rows_through_the_override_and_gets_its_own_result():
    plain = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 4))
    model = get_peft_model(plain, LoraConfig(target_modules=["1"], trainable_token_indices={"0": [1, 3]}))
    (layer,) = filter(trains_rows, model.modules())
    torch.nn.init.normal_(layer.trainable_tokens_delta["default"])
    expected, sent = model(ids := torch.arange(5)), []
    with overridden([merging_override(layer, lambda rows, _: sent.append(rows.tolist()) or rows)]):
        assert model(ids).equal(expected)
    assert sent == [[1, 3]]


def test_a_plain_loras_factors_give_its_output_and_dora_is_not_plain():
    def adapted(**settings):
        config = LoraConfig(target_modules=["0"], init_lora_weights=False, lora_alpha=3, **settings)
        return get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 5)), config).base_model.model[0]

    layer, inputs = adapted(lora_bias=True), torch.randn(3, 4)
    assert (is_plain_lora(layer), is_plain_lora(adapted(use_dora=True))) == (True, False)
    states, up, bias = lora_factors(layer, inputs, dropout=False)
    torch.testing.assert_close(inputs @ layer.base_layer.weight.T + states @ up.T + bias, layer(inputs))
