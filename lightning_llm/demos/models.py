"""The models behind `demo://` names, for the offline configs that need trained weights to start from."""

from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from lightning_llm.console import Meter
from lightning_llm.data.atomic import atomic
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.dataset import IGNORE
from lightning_llm.demos.data import products, sums
from lightning_llm.demos.tools import calling_tokenizer, lessons
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.source import ModelSource
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.modeling.packed.segments import pack_padded
from lightning_llm.modeling.state import seeded
from lightning_llm.text.tokenization.tokenizer import load_tokenizer

_T = TypeVar("_T")
_CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.06,
}
# Each trains until its running loss on the tokens of an answer falls below this.
_LOSSES = {"demo://novice": 0.25, "demo://expert": 0.01, "demo://apprentice": 0.004}
_MOST_STEPS = 3000
_BATCH = 32


def with_demo_folder(name: _T) -> _T | str:
    """The folder of a `demo://` model, which `with_demo_model` fills. Anything else as it is."""
    if not (isinstance(name, str) and name.startswith("demo://")):
        return name
    if name not in _LOSSES:
        raise UserError(f"{name} is no model. The demo models are: {', '.join(_LOSSES)}.")
    return str(Cache(None).folder / "demo" / f"{name.removeprefix('demo://')}-1")


def with_demo_model(name: _T) -> _T | str:
    """As `with_demo_folder`, and the model is trained on its demo data at first use."""
    found = with_demo_folder(name)
    if found is not name and not (folder := Path(str(found))).is_dir():
        cache = Cache(None)
        with cache.writing(), cache.lock(str(name)):
            if not folder.is_dir():
                with (
                    atomic(folder) as partial,
                    seeded(0, torch.device("cpu")),
                    torch.inference_mode(False),
                    torch.enable_grad(),
                ):
                    _train(str(name), partial)
    return found


class _Lessons(NamedTuple):
    """Padded rows. Training ends by the loss of the `watched` tokens."""

    tokenizer: PreTrainedTokenizerBase
    ids: Tensor
    labels: Tensor
    watched: Tensor


def _of_sums() -> _Lessons:
    tokenizer = load_tokenizer("bytes")
    texts = ["<user>{question}</s><assistant><answer>{answer}</answer></s>".format(**record) for record in sums()]
    ids = torch.tensor(tokenizer(texts)["input_ids"])
    labels = ids.where(ids.eq(tokenizer.get_vocab()["<answer>"]).cumsum(1) > 0, IGNORE)
    return _Lessons(tokenizer, ids, labels, labels != IGNORE)


def _of_calls() -> _Lessons:
    """Whether to call is left to chance, and a product is beyond the model, so only the tool's use is watched."""
    tokenizer = calling_tokenizer()
    texts = [
        tokenizer.apply_chat_template(e["messages"], tools=e["tools"], tokenize=False) for e in lessons(products())
    ]
    rows, vocabulary = [torch.tensor(tokenizer.encode(str(text))) for text in texts], tokenizer.get_vocab()
    ids = pad_sequence(rows, batch_first=True, padding_value=vocabulary["<pad>"])
    places = torch.arange(ids.shape[1])
    opened, closed = (places.where(ids == vocabulary[token], -1).cummax(1).values for token in ("<assistant>", "</s>"))
    is_said = (opened > closed).roll(1, 1)
    return _Lessons(
        tokenizer,
        ids,
        ids.where(is_said, IGNORE),
        is_said & (ids == vocabulary["<tool_call>"]).cummax(1).values.roll(1, 1),
    )


def _train(name: str, folder: Path) -> None:
    """A plain loop, because a Trainer would join the job that asks for the model."""
    tokenizer, ids, labels, watched = _of_calls() if name == "demo://apprentice" else _of_sums()
    model: Any = ModelSource(model_config=_CONFIG).build(AutoModelForCausalLM, tokenizer)
    path = CausalLM(model)
    optimizer, running = torch.optim.AdamW(model.parameters(), 3e-3, fused=True), 1.0
    with Meter(f"Training {name}, once") as meter:
        for step in range(_MOST_STEPS):
            batch = torch.randint(len(ids), (_BATCH,))
            row = pack_padded(ids[batch], ids[batch] != tokenizer.pad_token_id, labels[batch])
            found = path.loss(row)
            (found.total / found.targets).backward()
            assert found.terms is not None
            loss = found.terms[watched[batch][labels[batch] != IGNORE]].mean().nan_to_num(running)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            running = 0.9 * running + 0.1 * loss.item()
            meter.update(None, f"loss {running:.3f}", announce=step == 0)
            if running < _LOSSES[name]:
                break
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
