"""GRPO with other models beside the policy: reward models, and a teacher."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from lightning_llm import DPODataModule, GRPODataModule, GRPOModule, RewardModule, UserError
from lightning_llm.text.chat.template import with_template
from tests.harness.tasks import BERT, BLOOM
from tests.harness.tiny import LLAMA, trainer
from tests.tasks.chats import BYTES, PLAIN_SGD, new_model, pairs, saved_model
from tests.tasks.judges import parity, prompts, reward_model, stopping_model
from tests.tasks.test_classification import framing
from tests.tasks.test_grpo import SIZE, fit

RECORDS = prompts(3)
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def judged(folder, judge, records=RECORDS, **data):
    """Each prompt and completion as functions see them, and each prompt's mean score from the reward model."""

    def noted(prompts, completions):
        seen.extend(zip(prompts, completions, strict=True))
        return [None] * len(prompts)

    seen, module = [], GRPOModule(stopping_model(), reward_funcs=[noted, judge], **SIZE)
    return seen, trainer(folder).predict(module, GRPODataModule(records, tokenizer=BYTES, **data))


def check_scores(lines, name, scores):
    means = torch.tensor(scores).view(len(lines), -1).mean(1).tolist()
    assert [line[f"rewards/{name}"] for line in lines] == pytest.approx(means, abs=1e-5)


@pytest.mark.parametrize("config", [LLAMA, BLOOM])
def test_a_reward_model_reads_the_conversation_through_its_own_template(tmp_path, config):
    tokenizer, records = with_template(BYTES, CHATML), [RECORDS[0], {"prompt": "A plain question"}]
    folder = reward_model(tmp_path / "judge", config, tokenizer)
    seen, lines = judged(tmp_path, folder, records, system_prompt="Be brief.")
    model, scores = AutoModelForSequenceClassification.from_pretrained(folder), []
    for prompt, said in seen:
        if isinstance(prompt, str):
            prompt, said = (
                [seen[0][0][0], {"role": "user", "content": prompt}],
                [{"role": "assistant", "content": said}],
            )
        text = tokenizer.apply_chat_template(prompt + said, tokenize=False)
        scores.append(model(**tokenizer(text, return_tensors="pt")).logits.item())
    check_scores(lines, "judge", scores)


def test_an_encoder_without_a_template_gets_a_pair_of_texts(tmp_path, monkeypatch):
    (tokenizer := framing()).chat_template = None
    model = AutoModelForSequenceClassification.from_pretrained(reward_model(tmp_path / "judge", BERT, tokenizer))
    monkeypatch.chdir(tmp_path)
    for judge in ("judge", model):
        seen, lines = judged(tmp_path, judge)
        texts = [(prompt[0]["content"], said[0]["content"]) for prompt, said in seen]
        check_scores(lines, "judge", [model(**tokenizer(*pair, return_tensors="pt")).logits.item() for pair in texts])


def test_the_adapter_of_a_reward_run_scores_an_answer_as_in_its_training(tmp_path):
    from lightning_llm.core.module.reward_model import RewardModel

    module, records = RewardModule(saved_model(tmp_path / "base"), lora={"r": 2}, **PLAIN_SGD), pairs(3)
    trainer(tmp_path, max_steps=2).fit(module, DPODataModule(records))
    expected = [line["chosen"] for line in trainer(tmp_path).predict(module, DPODataModule(records))]
    module.export(tmp_path / "judge", adapter=True)
    (judge := RewardModel(tmp_path / "judge", None)).load(torch.device("cpu"))
    asked = [[{"role": "user", "content": record["prompt"]}] for record in records]
    assert judge(asked, asked, [f"<answer>{r['chosen']}</answer>" for r in records]) == pytest.approx(
        expected, abs=1e-5
    )


def test_a_model_without_one_score_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"reward model .* must give one score, and has no head for sequences"):
        judged(tmp_path, saved_model(tmp_path / "talker"))


def plain_terms(student, teacher, sampled, temperature):
    """For each completion, each token's log-probability and KL(student || teacher), from whole logits."""
    for number, ids in enumerate(sampled):
        asked = BYTES.apply_chat_template(RECORDS[number // 4]["prompt"], add_generation_prompt=True)["input_ids"]
        ours, theirs = (each(torch.tensor([asked + ids])).logits[0, len(asked) - 1 : -1] for each in (student, teacher))
        ours, theirs = (
            torch.distributions.Categorical(logits=each[:, : len(BYTES)] / temperature) for each in (ours, theirs)
        )
        yield ours.log_prob(torch.tensor(ids)), torch.distributions.kl_divergence(ours, theirs)


@pytest.mark.parametrize(
    ("loss_type", "has_reward", "wider"), [("dapo", False, "student"), ("grpo", True, "teacher"), ("dr_grpo", True, "")]
)
def test_the_student_learns_the_reverse_kl_on_its_own_samples(tmp_path, monkeypatch, loss_type, has_reward, wider):
    """One head may be padded. Without padding, the student's own head makes the logits."""
    from lightning_llm.tasks.grpo.objective import Objective

    models = {"student": stopping_model(), "teacher": new_model(LLAMA | {"hidden_size": 32}, seed=1)}
    if wider:
        models[wider].resize_token_embeddings(len(BYTES) + 5, mean_resizing=False)
    else:
        monkeypatch.setattr("lightning_llm.modeling.packed.probe._Probe._check_fused", lambda _: 1 / 0)
    for name, model in models.items():
        for part in (model, BYTES):
            part.save_pretrained(tmp_path / name)
    rollouts, sums = [], Objective.sums
    monkeypatch.setattr(Objective, "sums", lambda *given: rollouts.append(given[2:4]) or sums(*given))
    settings = {"reward_funcs": parity if has_reward else None, "loss_type": loss_type, "temperature": 0.8} | SIZE
    module = GRPOModule(tmp_path / "student", teacher=tmp_path / "teacher", distillation_weight=0.5, **settings)
    record = fit(tmp_path, module, GRPODataModule(RECORDS, shuffle=False), 1)
    ((rollout, advantages),) = rollouts
    terms = list(plain_terms(*models.values(), rollout.completions, 0.8))
    losses = [0.5 * kl - advantage * log_probs for (log_probs, kl), advantage in zip(terms, advantages, strict=True)]
    means = {"dapo": torch.cat(losses).mean(), "grpo": sum(own.mean() for own in losses) / 12}
    means.get(loss_type, torch.cat(losses).sum() / (12 * 7)).backward()
    expected = [weight.grad for weight in models["student"].parameters()]
    torch.testing.assert_close(record.gradients[0], expected, atol=1e-5, rtol=0)
    assert record.rows[0]["kl"] == pytest.approx(torch.cat([kl for _, kl in terms]).mean().item(), abs=1e-5)
    assert bool(advantages.any()) == has_reward == ("reward" in record.rows[0])


def test_without_rewards_one_sample_is_enough_and_the_kl_is_the_validation_loss(tmp_path):
    settings = {"teacher": saved_model(tmp_path / "teacher", seed=1), "num_generations": 1, "max_completion_length": 7}
    module = GRPOModule(saved_model(tmp_path / "student"), learning_rate=0.01, num_iterations=2, **settings)
    (before,) = trainer(tmp_path).validate(module, data := GRPODataModule(RECORDS, val=RECORDS), verbose=False)
    fit(tmp_path, module, data, 10, limit_val_batches=0)
    (after,) = trainer(tmp_path).validate(module, data, verbose=False)
    assert after["val/loss"] == after["val/kl"] < 0.8 * before["val/kl"]
    assert all(line["loss"] > 0 for line in trainer(tmp_path).predict(module, data))
    with pytest.raises(UserError, match="Both teacher and beta are set"):
        GRPOModule(model_config=LLAMA, beta=0.1, **settings)
