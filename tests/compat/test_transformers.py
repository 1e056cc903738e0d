"""What `compat/transformers.py` relies on."""

from pathlib import Path

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig, ViTConfig

from lightning_llm.compat import transformers as compat

IDS = torch.ones(1, 3, dtype=torch.long)


@pytest.fixture
def model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=8, **sizes))


def test_a_configs_attribute_chooses_the_attention(model):
    calls = []
    AttentionInterface.register("noting", lambda _, query, *__, **___: (calls.append(1) or query.transpose(1, 2), None))
    vars(model.config)[compat.ATTENTION_ATTRIBUTE] = "noting"
    model(IDS)
    assert calls == [1]


def test_a_checkpointed_layer_runs_through_its_attribute(model):
    model.train().gradient_checkpointing_enable()
    own, calls = vars(model.model.layers[0]), []
    assert compat.CHECKPOINT_ATTRIBUTE in own
    own[compat.CHECKPOINT_ATTRIBUTE] = lambda function, *args: calls.append(1) or function(*args)
    model(IDS, use_cache=False)
    assert calls == [1]


def test_an_auto_class_knows_its_configs(model):
    assert compat.has_class_for(AutoModelForCausalLM, model.config)
    assert not compat.has_class_for(AutoModelForCausalLM, ViTConfig())


def test_weights_go_to_the_writer_that_is_given(model, tmp_path):
    written = {}
    with compat.writing_weights_with(lambda tensors, path, metadata: written.update({Path(path).name: set(tensors)})):
        model.save_pretrained(tmp_path)
    assert written == {"model.safetensors": set(model.state_dict())}


def test_a_model_is_saved_with_no_check_and_no_unwrapping(model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.modeling_utils.extract_model_from_parallel", None)
    model.generation_config.temperature = 0.5
    with compat.saving_as_is():
        model.save_pretrained(tmp_path)
    assert "0.5" in (tmp_path / "generation_config.json").read_text()
