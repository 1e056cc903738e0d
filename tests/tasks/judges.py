"""Reward functions, prompts and a talkative model for the tests of GRPO."""

import torch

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
