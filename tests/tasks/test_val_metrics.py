"""What validation says beside the loss, against plain transformers."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_llm import PretrainDataModule, PretrainModule, RunFolder, SFTDataModule, SFTModule, Source, exact_match
from lightning_llm.demos.images import record
from lightning_llm.errors import UserError
from lightning_llm.runtime.callbacks.spikes import SpikeWatch
from lightning_llm.text.tokenization.byte_counts import bytes_of_tokens
from tests.harness.promises import metrics
from tests.harness.tiny import LLAMA, WITH_DROPOUT, documents, trainer
from tests.tasks.chats import BYTES, PLAIN_SGD, conversations, new_model, saved_model
from tests.tasks.pictures import LLAVA, LLAVA_PROCESSOR

SIZES = {"max_length": 100, "batch_tokens": 200}


def code_points(completion_ids, **_):
    """Tells nearly any two answers apart."""
    return [float(sum(ids) % 97) for ids in completion_ids]


def generated(model, messages, most=6):
    prompt = BYTES.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.eval().generate(**prompt, max_new_tokens=most, do_sample=False, eos_token_id=BYTES.eos_token_id)
    return output[0, prompt["input_ids"].shape[1] :].tolist()


def test_each_record_is_answered_once_as_generate_answers_it_and_is_counted_for_its_source(tmp_path):
    seen, records = [], [each | {"number": number} for number, each in enumerate(conversations(9))]

    def spy(prompts, completions, completion_ids, answer, number):
        seen.extend(zip(number, prompts, answer, completion_ids, strict=True))
        assert all(each[0]["role"] == "assistant" for each in completions)
        return [None if n == 0 else float(n) for n in number]

    module = SFTModule(saved_model(tmp_path / "base"), val_metrics=[spy, code_points], val_max_new_tokens=6)
    data = SFTDataModule(val=[Source(records[:4], name="a"), Source(records[4:], name="b")], **SIZES)
    (logged,) = trainer(tmp_path).validate(module, data, verbose=False)
    answers = [generated(new_model(), each["messages"][:-1]) for each in records]
    assert seen == [
        (each["number"], each["messages"][:-1], each["messages"][-1]["content"], ids)
        for each, ids in zip(records, answers, strict=True)
    ]
    assert (logged["val/spy"], logged["val/a/spy"], logged["val/b/spy"]) == (4.5, 2, 6)
    assert logged["val/code_points"] == pytest.approx(sum(code_points(answers)) / 9)


def test_an_answer_stops_at_the_models_last_position_and_a_plain_record_gets_plain_text(tmp_path):
    seen = {}

    def spy(prompts, completions, completion_ids, answer):
        seen.update(
            {p: (type(c), len(i), a) for p, c, i, a in zip(prompts, completions, completion_ids, answer, strict=True)}
        )
        return [0] * len(prompts)

    records = [{"instruction": "Q" * size, "output": "A"} for size in (5, 120)]
    module = SFTModule(saved_model(tmp_path / "base", WITH_DROPOUT), val_metrics=spy, val_max_new_tokens=9)
    trainer(tmp_path).validate(module, SFTDataModule(val=records, max_length=128), verbose=False)
    assert seen == {"Q" * 5: (str, 9, "A"), "Q" * 120: (str, 128 - 123, "A")}


def test_a_model_that_sees_answers_about_its_images(tmp_path):
    module = SFTModule(model_config=LLAVA, val_metrics=code_points, val_max_new_tokens=4)
    data = SFTDataModule(val=[record(0), record(5)], processor=LLAVA_PROCESSOR, tokenizer="bytes")
    (logged,) = trainer(tmp_path).validate(module, data, verbose=False)
    (batch,) = data.val_dataloader()
    starts = (batch["position_ids"][0] == 0).nonzero().flatten().tolist()
    answers = []
    for ids, labels, images in zip(
        *(batch[k][0].tensor_split(starts[1:]) for k in ("input_ids", "labels")), batch["images"], strict=True
    ):
        prompt = ids[: int(((labels[1:] != -100) & (labels[:-1] == -100)).nonzero()[-1]) + 1][None]
        output = module.model.eval().generate(input_ids=prompt, **images, max_new_tokens=4, do_sample=False)
        answers.append(output[0, prompt.shape[1] :].tolist())
    assert logged["val/code_points"] == pytest.approx(sum(code_points(answers)) / 2)


def fit(folder, steps, callback, **settings):
    torch.manual_seed(0)
    module = SFTModule(model_config=LLAMA, val_max_new_tokens=3, **PLAIN_SGD | settings)
    data = SFTDataModule(conversations(30), val_size=4, tokenizer="bytes", window_size=1500, **SIZES)
    trainer(folder, max_steps=steps, callbacks=[callback]).fit(module, data)
    return metrics(folder)


def test_metrics_change_neither_training_nor_the_held_out_records_and_may_be_added_on_a_resume(tmp_path):
    plain = fit(tmp_path / "plain", 4, RunFolder(validate_every=2))
    fit(tmp_path / "added", 2, RunFolder(validate_every=2))
    added = fit(tmp_path / "added", 4, RunFolder(validate_every=2), val_metrics="lightning_llm.exact_match")
    assert added[-1].pop("val/exact_match") == 0
    assert added == plain


def test_best_follows_the_monitor_in_its_direction_and_another_monitor_keeps_the_earlier_best(tmp_path):
    def peaks_at_two(trainer_state, completions):
        return [-abs(trainer_state.global_step - 2)] * len(completions)

    def best():
        return json.loads((tmp_path / "best" / "best.json").read_text())

    rows = fit(tmp_path, 4, RunFolder(validate_every=1, monitor="val/peaks_at_two"), val_metrics=peaks_at_two)
    assert (best()["step"], best()["monitor"], best()["val/peaks_at_two"]) == (2, "val/peaks_at_two", 0)
    assert min(rows, key=lambda row: row["val/loss"])["step"] != 2
    fit(
        tmp_path,
        6,
        RunFolder(validate_every=1, monitor="val/peaks_at_two", monitor_mode="min"),
        val_metrics=peaks_at_two,
    )
    assert (best()["step"], (tmp_path / "best-step-2").is_dir()) == (6, True)
    with pytest.raises(UserError, match="Did you mean val/mean_token_accuracy"):
        fit(tmp_path, 7, RunFolder(monitor="val/mean_token_acuracy"))
    assert (tmp_path / "checkpoints" / "step-7.ckpt").is_file()


def test_exact_match_looks_past_reasoning_tags_and_spacing_alone():
    said = [
        "<think>no</think> <answer>New  York</answer>",
        [{"role": "assistant", "content": "10"}],
        "new york",
        "b",
        "",
    ]
    assert exact_match(said, ["New York", 10, "New York", ["a", "b"], None]) == [1, 1, 0, 1, None]


def test_bits_per_byte_and_accuracy_are_those_of_the_plain_model(tmp_path):
    texts, tokenizer = documents(6), BYTES.train_new_from_iterator(documents(50), 300)
    (base := AutoModelForCausalLM.from_config(new_model().config)).resize_token_embeddings(len(tokenizer))
    data = PretrainDataModule(val=Source(texts), tokenizer=tokenizer, max_length=512)
    (logged,) = trainer(tmp_path).validate(PretrainModule(base), data, verbose=False)
    nats = size = right = targets = 0
    for text in texts:
        ids = torch.tensor([*tokenizer.encode(text), tokenizer.eos_token_id])
        logits = base(ids[None]).logits[0, :-1].detach()
        nats += float(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum"))
        size += len(text.encode()) - len(tokenizer.decode(ids[:1]).encode())
        right, targets = right + int((logits.argmax(1) == ids[1:]).sum()), targets + len(ids) - 1
    assert size > 2 * targets
    assert logged["val/bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)
    assert logged["val/mean_token_accuracy"] == pytest.approx(right / targets)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "FacebookAI/xlm-roberta-base"])
def test_the_bytes_of_a_texts_tokens_add_up_to_its_own(name):
    tokenizer, text = AutoTokenizer.from_pretrained(name), " Déjà vu, 東京 and Ελλάδα."
    assert bytes_of_tokens(tokenizer)[tokenizer.encode(text)].sum() == len(text.encode())


def test_a_spike_is_reported_once_and_noise_or_a_loss_around_zero_never():
    def reported(losses):
        watch = SpikeWatch([])
        return [step for step, loss in enumerate(losses) if watch.usual_below(loss) is not None]

    noise = torch.randn(300, generator=torch.Generator().manual_seed(0)).tolist()
    falling = [2 + 6 * 0.97**step + 0.1 * each for step, each in enumerate(noise)]
    assert reported(falling) == reported([0.01 * each for each in noise] + [1]) == []
    assert reported([*falling[:200], 4.0, 3.8, math.nan, *falling[203:]]) == [200]
