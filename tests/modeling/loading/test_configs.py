"""A misspelt setting of the model is refused when the module is made, before any data is read."""

import pytest

from lightning_llm import SFTModule, UserError
from lightning_llm.modeling.loading.configs import config_from, require_known_settings
from tests.harness.tiny import LLAMA
from tests.tasks.pictures import IDEFICS, LLAVA


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_config": LLAMA | {"hiden_size": 8}}, "Did you mean hidden_size?"),
        ({"model_config": LLAVA | {"text_config": {"hiden_size": 8}}}, "text_config has no .* mean hidden_size?"),
        ({"model_config": IDEFICS | {"vision_config": {"patchsize": 8}}}, "Did you mean patch_size?"),
        ({"model_config": LLAVA | {"text_config": {"model_type": "lama"}}}, "text_config: .* Did you mean llama?"),
        ({"model_config": LLAMA | {"rotary_pct": 0.5}}, "llama has no setting"),
        ({"model_config": {"model_type": "qwen3_5_text", "image_grid_thw": 1}}, "qwen3_5_text has no setting"),
        ({"model_kwargs": {"dtpye": "float32"}}, "Did you mean dtype?"),
        ({"teacher_kwargs": {"revison": "v1"}}, "teacher_kwargs has no .* Did you mean revision?"),
    ],
)
def test_a_misspelt_setting_is_offered_the_right_one(settings, message):
    with pytest.raises(UserError, match=message):
        SFTModule(**settings)


def test_what_transformers_reads_without_declaring_it_reaches_the_model():
    assert not hasattr(SFTModule(model_config=LLAVA).model.get_encoder(modality="image"), "head")
    module = SFTModule(model_config=LLAMA | {"num_labels": 5}, model_kwargs={"experts_implementation": "eager"})
    assert module.model.config.num_labels == 5


@pytest.mark.parametrize(
    ("model_type", "setting"),
    [
        ("modernbert", {"global_attn_every_n_layers": 2}),
        ("modernbert", {"local_rope_theta": 500.0}),
        ("gemma3_text", {"sliding_window_pattern": 2}),
        ("gpt_neox", {"rotary_pct": 0.5}),
        ("qwen3_next", {"full_attention_interval": 2}),
        ("qwen2_vl", {"vision_config": {"model_type": "qwen2_vl", "hidden_size": 8, "depth": 1, "mlp_ratio": 2}}),
        ("mpt", {"attn_config": {"model_type": "", "alibi_bias_max": 4}}),
    ],
)
def test_a_setting_that_changes_a_real_config_is_accepted(model_type, setting):
    plain = {"model_type": model_type}
    require_known_settings(plain | setting)
    changed, usual = (config_from(each, None).to_dict() for each in (plain | setting, plain))
    assert any(changed[key] != usual[key] for key in usual)


@pytest.mark.parametrize(
    ("model_type", "setting"),
    [
        ("deberta-v2", {"relative_attention": True, "position_buckets": 8, "share_att_key": True}),
        ("deberta-v2", {"conv_kernel_size": 3, "conv_act": "gelu"}),
        ("modernbert", {"global_attn_every_n_layers": 3}),
    ],
)
def test_a_setting_that_only_the_model_reads_or_that_has_its_default_is_accepted(model_type, setting):
    require_known_settings({"model_type": model_type} | setting)
