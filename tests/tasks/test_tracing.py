"""From a number back to its records: `score`, `inspect --step`, `skip` and the loss of each source."""

import json
import random
from functools import partial

import jiwer
import pytest
import torch
import torch.nn.functional as F
from lightning import Callback
from transformers import AutoModelForCausalLM

from lightning_llm import (
    ASRDataModule,
    ASRModule,
    DPODataModule,
    DPOModule,
    GRPODataModule,
    GRPOModule,
    MLMDataModule,
    MLMModule,
    PretrainDataModule,
    PretrainModule,
    RunFolder,
    SFTDataModule,
    SFTModule,
    Source,
)
from lightning_llm.cli import main
from lightning_llm.errors import UserError
from tests.audio.clips import TINY, write_clips
from tests.harness.launch import succeed, write_config
from tests.harness.promises import metrics
from tests.harness.tasks import BERT, task_config
from tests.harness.tiny import LLAMA, check_same_weights, documents, ids_of, sequences_of, trainer, write_jsonl
from tests.tasks.chats import BYTES, new_model, pairs, saved_model
from tests.tasks.judges import prompts
from tests.tasks.test_val_metrics import code_points, generated

SIZES = {"max_length": 128, "batch_tokens": 300}


def plain_nll(model, ids, first=1):
    """Summed over the tokens from `first` on."""
    ids = torch.tensor(ids)
    return float(
        F.cross_entropy(model.eval()(ids[None]).logits[0, first - 1 : -1].detach(), ids[first:], reduction="sum")
    )


def answer_nll(model, question, answer):
    """And the number of the answer's tokens, up to its end token."""
    prompt = BYTES.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)["input_ids"]
    ids = BYTES.encode(f"<answer>{answer}</answer></s>")
    return plain_nll(model, prompt + ids, len(prompt)), len(ids)


def column(lines, name):
    return pytest.approx([line[name] for line in lines], abs=1e-5, rel=1e-5)


class OwnLoss(PretrainModule):
    def compute_loss(self, batch):
        return {"loss": self.packed.loss(batch)}


@pytest.mark.parametrize(("kind", "isolate"), [(PretrainModule, True), (PretrainModule, False), (OwnLoss, True)])
def test_a_document_is_scored_alone_and_whole_even_if_it_is_cut_or_repeated(tmp_path, kind, isolate):
    texts, model = (documents(14, longest=20) * 2)[:16], new_model()
    path = write_jsonl(tmp_path / "texts.jsonl", texts)
    options = {"max_length": 40, "batch_tokens": 120, "window_size": 400, "isolate_documents": isolate}
    lines = trainer(tmp_path).predict(kind(model), PretrainDataModule(predict=path, tokenizer="bytes", **options))
    pieces = [[ids[at : at + 40] for at in range(0, len(ids), 40)] for ids in map(ids_of, texts)]
    assert max(map(len, pieces)) > 1
    assert [(each["file"], each["line"], each["tokens"]) for each in lines] == [
        (str(path), number, len(text.encode()) + 1) for number, text in enumerate(texts, 1)
    ]
    means = [sum(plain_nll(model, ids) for ids in own) / sum(len(ids) - 1 for ids in own) for own in pieces]
    assert means == column(lines, "loss")


def test_a_conversation_is_scored_by_its_answer_and_a_pair_by_its_margin(tmp_path):
    records, policy, reference = pairs(7), new_model(), new_model(seed=1)
    turns = [{"prompt": each["prompt"], "completion": each["chosen"]} for each in records]
    lines = trainer(tmp_path).predict(SFTModule(policy), SFTDataModule(turns, tokenizer="bytes", **SIZES))
    sums = [answer_nll(policy, *each.values()) for each in turns]
    assert [total / count for total, count in sums] == column(lines, "loss")

    module = DPOModule(saved_model(tmp_path / "a"), ref_model=saved_model(tmp_path / "b", seed=1))
    lines = trainer(tmp_path).predict(module, DPODataModule(val=records, **SIZES))
    gains = torch.tensor(
        [
            [
                answer_nll(reference, pair["prompt"], pair[side])[0] - answer_nll(policy, pair["prompt"], pair[side])[0]
                for side in ("chosen", "rejected")
            ]
            for pair in records
        ]
    )
    margins = 0.1 * (gains[:, 0] - gains[:, 1])
    assert margins.tolist() == column(lines, "margin")
    assert (-F.logsigmoid(margins)).tolist() == column(lines, "loss")


def test_a_prompt_is_scored_by_the_reward_of_its_completions(tmp_path):
    settings = {"reward_funcs": code_points, "num_generations": 2, "max_completion_length": 6, "top_k": 1}
    module, records = GRPOModule(saved_model(tmp_path / "base"), **settings), prompts(6)
    lines = trainer(tmp_path).predict(module, GRPODataModule(predict=records, **SIZES))
    assert code_points([generated(new_model(), each["prompt"]) for each in records]) == column(lines, "reward")


def test_a_masked_document_is_joined_to_no_other(tmp_path):
    texts, module = documents(7), MLMModule(model_config=BERT)
    options = {"tokenizer": "bytes", "mask_token": "<mask>", "max_length": 100}
    lines = trainer(tmp_path).predict(module, MLMDataModule(predict=Source(texts), **options))
    alone = [next(iter(MLMDataModule(val=Source([text]), **options).val_dataloader())) for text in texts]
    losses = [module.model.eval()(input_ids=each["input_ids"], labels=each["labels"]).loss.item() for each in alone]
    assert losses == column(lines, "loss")


def test_a_clip_is_scored_by_its_loss_and_its_word_errors(tmp_path):
    write_clips(tmp_path / "corpus", 6, seed=0, name="train.jsonl")
    module, data = ASRModule(model_config=TINY), ASRDataModule(tmp_path / "corpus", batch_frames=500)
    lines = trainer(tmp_path).predict(module, data)
    assert [line["line"] for line in lines] == [1, 2, 3, 4, 5, 6]
    records = map(json.loads, (tmp_path / "corpus" / "train.jsonl").read_text().splitlines())
    for number, (record, line) in enumerate(zip(records, lines, strict=True)):
        own = write_jsonl(tmp_path / "corpus" / f"{number}.json", [record])
        (batch,) = ASRDataModule(val=own, tokenizer=data.tokenizer).val_dataloader()
        logits, lengths = module.model.eval()(batch["mel"], batch["mel_lengths"])
        blank = logits.shape[-1] - 1
        loss = F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), batch["txt"], lengths, batch["txt_lengths"], blank)
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert line["wer"] == pytest.approx(jiwer.wer(batch["transcripts"], module.transcribe(batch["audio_paths"])))


def read_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


_in_acceptance = partial(pytest.param, marks=pytest.mark.acceptance)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["pretraining", "answers", *map(_in_acceptance, ["dpo", "grpo", "masked", "speech"])])
def test_two_processes_give_the_scores_of_one(tmp_path, task):
    judged = {"val_metrics": "tests.tasks.test_val_metrics.code_points", "val_max_new_tokens": 4}
    config = task_config("sft with lora", tmp_path, **judged) if task == "answers" else task_config(task, tmp_path)
    config["trainer"] |= {"max_steps": 1, "default_root_dir": str(run := tmp_path / "run"), "accelerator": "cpu"}
    main(["fit", f"--config={write_config(tmp_path / 'config.yaml', config)}"])
    command = ["score", str(run), config["data"]["init_args"]["train"]]
    main([*command, f"--output={tmp_path / 'one.jsonl'}"])
    succeed([*command, f"--output={tmp_path / 'two.jsonl'}"], 2)
    one, two = read_lines(tmp_path / "one.jsonl"), read_lines(tmp_path / "two.jsonl")
    assert len(one) >= 16
    assert two == [pytest.approx(line, abs=1e-5) for line in one]
    if task == "answers":
        succeed(["fit", f"--config={tmp_path / 'config.yaml'}", f"--trainer.default_root_dir={tmp_path / 'two'}"], 2)
        assert metrics(tmp_path / "two")[-1]["val/code_points"] == pytest.approx(metrics(run)[-1]["val/code_points"])


class Seen(Callback):
    """The sequences of each step's micro-batches."""

    steps = None

    def on_train_start(self, trainer, module):
        Seen.steps = {}

    def on_train_batch_start(self, trainer, module, batch, index):
        own = [] if batch["batch_info"].micro_batch.is_filler else sequences_of(batch)
        Seen.steps.setdefault(trainer.global_step + 1, []).append(own)


def test_planted_garbage_is_ranked_worst_found_in_its_step_and_skipped_without_moving_anything_else(tmp_path, capsys):
    rng, texts = random.Random(0), documents(400)
    planted = sorted(rng.sample(range(1, 401), 20))
    for line in planted:
        texts[line - 1] = "".join(rng.choices("BDFGHJKQVWXZ#$%&", k=30))
    path, run = write_jsonl(tmp_path / "corpus.jsonl", texts), tmp_path / "run"
    data = {"train": str(path), "max_length": 80, "batch_tokens": 160, "batches_per_step": 2, "window_size": 5000}
    config = {
        "model": {
            "class_path": "lightning_llm.PretrainModule",
            "init_args": {"model_config": LLAMA, "learning_rate": 0.01},
        },
        "data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": data},
        "trainer": {"max_steps": 50, "default_root_dir": str(run), "callbacks": [{"class_path": f"{__name__}.Seen"}]},
    }
    main(
        [
            "fit",
            f"--config={write_config(tmp_path / 'config.yaml', config)}",
            "--save_every=10",
            "--keep_checkpoints=null",
        ]
    )
    before = Seen.steps
    assert metrics(run)[-1]["epoch"] == 1

    main(["score", str(run), str(path), "--output", str(tmp_path / "scores.jsonl")])
    worst = sorted(read_lines(tmp_path / "scores.jsonl"), key=lambda line: -line["loss"])[:20]
    assert sorted(line["line"] for line in worst) == planted
    assert f":{worst[0]['line']} " in capsys.readouterr().out

    garbage = [ids_of(texts[line - 1]) for line in planted]
    spoilt = [step for step, batches in before.items() if any(ids in batch for batch in batches for ids in garbage)]
    for step in (spoilt[0], spoilt[len(spoilt) // 2], spoilt[-1]):
        main(["inspect", f"--config={run / 'config.yaml'}", f"--step={step}", "--json"])
        records = json.loads(capsys.readouterr().out)["records"]
        assert [ids_of(texts[each["line"] - 1]) for each in records] == [ids for own in before[step] for ids in own]
    unused = PretrainDataModule(**data, tokenizer="bytes")
    found = {each["line"]: step for step in spoilt for each in unused.records_at(step)}
    assert all(any(ids_of(texts[line - 1]) in batch for batch in before[found[line]]) for line in planted)

    skip = json.dumps([str(write_jsonl(tmp_path / "bad.jsonl", worst)), 15, "17-18"])
    main(
        ["fit", f"--config={run / 'config.yaml'}", f"--ckpt_path={run}/checkpoints/step-10.ckpt", f"--data.skip={skip}"]
    )
    assert Seen.steps == {
        step: [[ids for ids in batch if ids not in garbage and step not in (15, 17, 18)] for batch in batches]
        for step, batches in before.items()
        if step > 10
    }


@pytest.mark.parametrize("isolate", [True, False])
def test_a_step_with_skipped_records_is_that_of_the_others_and_a_skipped_step_moves_nothing(tmp_path, isolate):
    def fit(texts, steps, **options):
        sizes = {"max_length": 100, "batch_tokens": 100, "shuffle": False, "isolate_documents": isolate}
        data = PretrainDataModule(write_jsonl(tmp_path / "t.jsonl", texts), tokenizer="bytes", **sizes, **options)
        module = PretrainModule(
            new_model(), optimizer={"class_path": "torch.optim.SGD"}, weight_decay=1, learning_rate=0.1
        )
        trainer(tmp_path, max_steps=steps).fit(module, data)
        return module.model.state_dict()

    texts = documents(4, longest=3)
    check_same_weights(fit(texts, 2, skip=["t.jsonl:2-3", 2]), fit(texts[::3], 1))


def test_a_step_of_masked_chunks_lists_every_document_that_is_joined_in_them(tmp_path):
    path = write_jsonl(tmp_path / "texts.jsonl", documents(200))
    data = MLMDataModule(path, tokenizer="bytes", mask_token="<m>", max_length=32, batch_tokens=96, window_size=3000)
    steps = range(1, sum(1 for _ in data.train_dataloader()) + 1)
    assert {each["line"] for step in steps for each in data.records_at(step)} == set(range(1, 201))


@pytest.mark.parametrize(
    ("skip", "message"),
    [
        ("texts.jsonl:1", "may be .*a/texts.jsonl or .*b/texts.jsonl"),
        ("c/texts.jsonl:1", "is not a file of train"),
        ("9-3", "ends before it begins"),
        (0, "is not a step"),
        ("a/texts.jsonl", "a/texts.jsonl:1 has no file and line"),
    ],
)
def test_a_skip_that_names_nothing_certain_is_refused(tmp_path, monkeypatch, skip, message):
    monkeypatch.chdir(tmp_path)
    files = [write_jsonl(tmp_path / name / "texts.jsonl", documents(2)) for name in "ab"]
    with pytest.raises(UserError, match=message):
        PretrainDataModule(files, tokenizer="bytes", skip=skip).records_at(1)


def test_each_source_has_the_training_loss_of_its_own_records(tmp_path):
    texts = {"a": documents(30, 1), "b": documents(5, 2)}
    sources = [Source(own, name=name) for name, own in texts.items()]
    data = PretrainDataModule(
        sources, tokenizer="bytes", max_length=80, batch_tokens=80, batches_per_step=2, window_size=600
    )
    module = PretrainModule(
        saved_model(tmp_path / "base"), optimizer={"class_path": "torch.optim.SGD"}, learning_rate=1e-12
    )
    trainer(tmp_path / "run", max_epochs=1, callbacks=[RunFolder(), Seen()]).fit(module, data)
    model, rows = AutoModelForCausalLM.from_pretrained(tmp_path / "base"), metrics(tmp_path / "run")
    assert 0 < sum("train/b/loss" in row for row in rows) < len(rows)
    for row, (name, own) in ((row, source) for row in rows for source in texts.items()):
        found = [ids for batch in Seen.steps[row["step"]] for ids in batch if ids in map(ids_of, own)]
        mean = found and sum(plain_nll(model, ids) for ids in found) / sum(len(ids) - 1 for ids in found)
        assert row.get(f"train/{name}/loss") == (pytest.approx(mean, rel=1e-5) if found else None)
