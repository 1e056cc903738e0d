"""A misspelt setting of the model is refused when the module is made, before any data is read."""

import pytest

from lightning_llm import SFTModule, UserError
from tests.harness.tiny import LLAMA
from tests.modules.pictures import IDEFICS, LLAVA


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_config": LLAMA | {"hiden_size": 8}}, "Did you mean hidden_size?"),
        ({"model_config": LLAVA | {"text_config": {"hiden_size": 8}}}, "text_config has no .* mean hidden_size?"),
        ({"model_config": IDEFICS | {"vision_config": {"patchsize": 8}}}, "Did you mean patch_size?"),
        ({"model_config": LLAVA | {"text_config": {"model_type": "lama"}}}, "text_config: .* Did you mean llama?"),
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
