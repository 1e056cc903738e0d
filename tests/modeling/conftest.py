import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": None}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SMALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_RULE = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_RULE |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
ARCHITECTURES = {
    "llama": DECODER,
    "qwen3": DECODER | {"tie_word_embeddings": True},
    "gemma2": DECODER
    | {
        "sliding_window": 4,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 1.5,
        "query_pre_attn_scalar": 4,
    },
    "gpt2": SIZES | {"n_positions": 32, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "mixtral": DECODER | EXPERTS | {"router_aux_loss_coef": 0.03},
    "mistral": DECODER | {"sliding_window": 5},
    "gpt_oss": DECODER | EXPERTS | {"sliding_window": 4},
    "llama4_text": DECODER
    | EXPERTS
    | {"intermediate_size_mlp": 48, "attention_chunk_size": 4, "attn_temperature_tuning": False},
    "phi": DECODER,
    "phi3": DECODER
    | {"original_max_position_embeddings": 64, "max_position_embeddings": 256}
    | {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}},
    "cohere": DECODER | {"logit_scale": 0.25},
    "granite": DECODER | {"logits_scaling": 3.0},
    "bloom": SIZES,
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": DECODER | DELTA_RULE,
    "qwen3_next": DECODER | DELTA_RULE | SMALL_EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": DECODER | SMALL_EXPERTS,
    "deepseek_v3": SIZES
    | {"num_key_value_heads": 4, "intermediate_size": 48, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1},
    "gemma4_text": DECODER
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4, "global_head_dim": 264}
    | {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8, "pad_token_id": 0},
    "jamba": DECODER
    | {
        "num_experts": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "mamba_d_state": 4,
        "use_mamba_kernels": False,
    },
}


def new_model(model_type, **changes):
    """In training mode, and by default with weights large enough for a mistake to show."""
    torch.manual_seed(0)
    settings = ARCHITECTURES[model_type] | {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.15}
    config = AutoConfig.for_model(model_type, **(settings | changes))
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").train()


def with_trained_rows(model):
    """Under LoRA, with the rows of some tokens trained in both tables."""
    from peft import LoraConfig, get_peft_model

    tables = ["embed_tokens"] if model.config.tie_word_embeddings else ["embed_tokens", "lm_head"]
    config = LoraConfig(target_modules=["q_proj"], trainable_token_indices={name: [5, 40, 41] for name in tables})
    return get_peft_model(model, config).get_base_model()


def new_row(lengths=(9, 9, 1, 14, 2, 6), device="cpu"):
    """A row for `CausalLM.loss`, with a quarter of the labels ignored."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, 96, (1, sum(lengths)), generator=generator)
    labels = ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.25, -100)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return ids.to(device), positions.to(device), labels.to(device), list(lengths)


def loss_of_each_alone(model, ids, _positions, labels, lengths):
    """The oracle: the model's own forward pass on one sequence at a time."""
    total = 0
    for sequence, wanted in zip(ids.split(lengths, 1), labels.split(lengths, 1), strict=True):
        logits = model(input_ids=sequence, use_cache=False).logits[0, :-1].float()
        total = total + torch.nn.functional.cross_entropy(logits, wanted[0, 1:], reduction="sum")
    return total


@pytest.fixture
def tiny():
    return new_model


@pytest.fixture
def row():
    return new_row


@pytest.fixture
def branching_row(row):
    """The arguments of `CausalLM.log_probs`: three answers to a prompt of 8 tokens, and two to a prompt of 3."""
    ids, positions, labels, lengths = row((12, 15, 9, 7, 5))
    for start, trunk, prompt in ((0, 0, 8), (12, 0, 8), (27, 0, 8), (36, 36, 3), (43, 36, 3)):
        ids[0, start : start + prompt] = ids[0, trunk : trunk + prompt]
        labels[0, start : start + prompt] = -100
    return (ids, positions, labels, lengths), [0, 7, 7, 0, 2]


@pytest.fixture
def plain_loss():
    return loss_of_each_alone


@pytest.fixture
def tokenizer():
    """Sixty-four words with SentencePiece's leading spaces. As in SmolLM2, the pad token is the EOS."""
    words = ["<unk>", "<s>", "▁w2", "</s>", *(f"▁w{number}" for number in range(4, 64))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")
