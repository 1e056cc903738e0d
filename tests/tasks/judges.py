"""Reward functions, prompts and a talkative model for the tests of GRPO."""

import os
import signal

import torch
from lightning import Callback
from transformers import AutoConfig, AutoModelForSequenceClassification

from lightning_llm.core.module.tools import Workers
from lightning_llm.text.chat.template import with_template
from tests.harness.tiny import LLAMA, documents
from tests.tasks.chats import BYTES, new_model


def prompts(count):
    texts = documents(count, longest=3)
    return [{"prompt": [{"role": "user", "content": text}], "level": 1 + n % 3} for n, text in enumerate(texts)]


def stopping_model(config=LLAMA, seed=0):
    """It stops now and then, so that completions differ in length."""
    model = new_model(config, seed)
    with torch.no_grad():
        model.get_output_embeddings().weight[BYTES.eos_token_id] *= 8
    return model


def capitals(completions, level, **_):
    """At level 3 it is the same for all, which makes a group with nothing to teach."""
    counts = [sum(map(str.isupper, completion[0]["content"])) for completion in completions]
    return [0.1 if own == 3 else count / own for count, own in zip(counts, level, strict=True)]


def parity(completion_ids, level, **_):
    return [None if own > 1 else ids[0] % 2 for ids, own in zip(completion_ids, level, strict=True)]


def classifier(config=LLAMA, seed=0, tokenizer=BYTES, **settings):
    torch.manual_seed(seed)
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    ids["eos_token_id"] = tokenizer.eos_token_id
    return AutoModelForSequenceClassification.from_config(AutoConfig.for_model(**config | ids | settings))


def reward_model(folder, config=LLAMA, tokenizer=BYTES):
    classifier(config, tokenizer=tokenizer, num_labels=1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


# A call is a few tokens, so that a model without any training makes some.
CALLING = """{% if tools %}<system>{{ tools[0].function.name }}</s>{% endif %}{% for m in messages %}<{{ m.role }}>\
{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}\
{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
CALL = '<call>echo{"text": "hi"}'


def echo(text: str):
    """Says it twice.

    Args:
        text: Anything.
    """
    return text * 2


def calling_model(folder):
    """It has one token for a whole call, which it likes as much as it likes to stop."""
    tokenizer = with_template(BYTES, CALLING)
    tokenizer.add_tokens(["<tool>", CALL])
    model = new_model(LLAMA | {"mlp_bias": True})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.bias[0] = 8.0
        model.lm_head.weight[[tokenizer.eos_token_id, len(tokenizer) - 1]] = torch.eye(16)[0] * 1.4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class DieBetweenTurns(Callback):
    """In the third step, once its tools have answered, the process kills itself."""

    def on_train_start(self, trainer, module):
        run = Workers.run

        def fatal(workers, calls, seeds):
            results = run(workers, calls, seeds)
            if calls and trainer.training and trainer.global_step == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return results

        Workers.run = fatal
