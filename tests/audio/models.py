"""Tiny speech models of transformers with random weights, saved as the Hub holds the real ones."""

import json

import torch
import transformers as tf

from lightning_llm.text.tokenization.bulk import byte_alphabet

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
CONVOLUTIONS = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
CAPITALS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETONSRDUGP'"]
_WHISPERS = [
    "<|startoftranscript|>",
    "<|en|>",
    "<|zh|>",
    "<|de|>",
    "<|translate|>",
    "<|transcribe|>",
    "<|notimestamps|>",
]


def whisper(folder, multilingual=True, bins=80, **settings):
    """Its window is three seconds."""
    vocabulary = {symbol: number for number, symbol in enumerate([*byte_alphabet(), "<|endoftext|>"])}
    tokenizer = tf.WhisperTokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "normalizer.json").write_text('{"colour": "color"}')
    tokenizer.add_special_tokens({"extra_special_tokens": _WHISPERS})
    ids = tokenizer.get_vocab()
    ends = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 256) | {"decoder_start_token_id": 257}
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
    settings |= {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes} | ends
    settings |= {"max_source_positions": 150, "max_target_positions": 28, "begin_suppress_tokens": None}
    torch.manual_seed(0)
    config = tf.WhisperConfig(vocab_size=len(ids), num_mel_bins=bins, d_model=16, init_std=0.3, **settings)
    model = tf.WhisperForConditionalGeneration(config)
    known = {"is_multilingual": multilingual, "no_timestamps_token_id": ids["<|notimestamps|>"], "max_length": 28}
    if multilingual:
        known["lang_to_id"] = {token: ids[token] for token in _WHISPERS[1:4]}
        known["task_to_id"] = {task: ids[f"<|{task}|>"] for task in ("translate", "transcribe")}
    # Random weights would write bytes that are no text.
    unwanted = [*range(32), *range(127, 256), *range(257, len(ids))]
    model.generation_config = tf.GenerationConfig(suppress_tokens=unwanted, **ends, **known)
    return _saved(folder, model, tokenizer, tf.WhisperFeatureExtractor(bins, chunk_length=3))


def ctc(folder, kind="wav2vec2", has_head=True, **settings):
    """Without a head it has no tokenizer either, as a model that was only pretrained on audio."""
    is_bert = kind == "wav2vec2-bert"
    settings = SIZES | ({"output_hidden_size": 16} if is_bert else CONVOLUTIONS) | settings
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(kind, vocab_size=len(CAPITALS), initializer_range=0.3, **settings)
    extractor = tf.SeamlessM4TFeatureExtractor() if is_bert else tf.Wav2Vec2FeatureExtractor()
    if not has_head:
        return _saved(folder, tf.AutoModel.from_config(config), extractor)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({symbol: number for number, symbol in enumerate(CAPITALS)}))
    model = tf.AutoModelForCTC.from_config(config)
    # The transcripts of the pipeline would spell out these tokens.
    model.lm_head.bias.data[1:4] = -30
    return _saved(folder, model, extractor, tf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")))


MODELS = {
    "whisper": whisper,
    "wav2vec2": ctc,
    "wav2vec2 large": lambda folder: ctc(folder, feat_extract_norm="layer", do_stable_layer_norm=True),
    "hubert": lambda folder: ctc(folder, "hubert"),
    "w2v-bert": lambda folder: ctc(folder, "wav2vec2-bert"),
}


def _saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)
