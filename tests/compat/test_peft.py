"""What `compat/peft.py` relies on."""

import torch
from peft import LoraConfig, get_peft_model

from lightning_llm.compat.peft import merging_override, trains_rows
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
