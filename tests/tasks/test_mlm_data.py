"""Chunks and masks."""

import re
from collections import Counter
from string import ascii_letters

import pytest
from transformers import AutoTokenizer, BertTokenizer

from lightning_llm import MLMDataModule, Source, UserError
from lightning_llm.text.tokenization.normalizer import normalize
from tests.harness.tiny import documents, sequences_of, write_jsonl

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PIECES = [*SPECIAL, "the", "cat", "sat", "on", "a", "mat", "and", "cafe", "ran", "far", ".", "##s", "##ting", *"猫狗"]
VOCABULARY = {piece: number for number, piece in enumerate([*PIECES, *"0123456789", *(f"##{n}" for n in range(10))])}
CLS, SEP, MASK = 2, 3, 4
TEXTS = documents(400)
CHUNKS_OF_A_FILE = 6


@pytest.fixture
def folder(tmp_path):
    for number in range(20):
        (tmp_path / "en").mkdir(exist_ok=True)
        (tmp_path / "en" / f"{number}.txt").write_text(
            "\r\n\n".join(f"  {t} " for t in TEXTS[20 * number :][:20]), "utf-8"
        )
    return tmp_path / "en"


def data(train, **settings):
    return MLMDataModule(train, **{"tokenizer": BertTokenizer(VOCABULARY), "max_length": 42, **settings})


def chunks(loader):
    """Each as what the model sees, the original, and the places that it must predict."""
    found = []
    for batch in loader:
        labels = iter(batch["labels"][0].tolist())
        for seen in sequences_of(batch):
            pairs = [(token, next(labels)) for token in seen]
            original = tuple(token if label == -100 else label for token, label in pairs)
            found.append((seen, original, [place for place, (_, label) in enumerate(pairs) if label != -100]))
    return found


def check_joined_without_loss(tokenizer, folder, text, max_length):
    loader = MLMDataModule(folder, tokenizer=tokenizer, max_length=max_length, shuffle=False).train_dataloader()
    originals = [original for _, original, _ in chunks(loader)]
    assert {len(chunk) for chunk in originals[:-1]} == {max_length}
    assert {(chunk[0], chunk[-1]) for chunk in originals} == {(tokenizer.cls_token_id, tokenizer.sep_token_id)}
    expected = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    assert [token for chunk in originals for token in chunk[1:-1]] == expected


def test_lines_are_joined_into_full_chunks_and_no_text_is_lost(folder):
    check_joined_without_loss(BertTokenizer(VOCABULARY), folder, " ".join(TEXTS), 42)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["answerdotai/ModernBERT-base", "google-bert/bert-base-multilingual-cased"])
@pytest.mark.parametrize("language", ["zh", "ja", "ko"])
def test_real_text_gives_the_ids_of_the_whole_joined_text(real_data, name, language):
    paths = sorted((real_data / "text" / language).glob("*.txt"))[:12]
    lines = [normalize(line) for path in paths for line in path.read_text("utf-8").splitlines()]
    check_joined_without_loss(AutoTokenizer.from_pretrained(name), paths, " ".join(filter(None, lines)), 512)


def test_thirty_percent_are_chosen_by_the_80_10_10_rule_and_never_a_special_token(folder):
    loader = data(folder).train_dataloader()
    fates, places, replacements = Counter(), Counter(), set()
    for seen, original, chosen in (chunk for _ in range(12) for chunk in chunks(loader)):
        assert len(chosen) == round(0.3 * (len(original) - 2))
        assert all(original[place] > MASK for place in chosen)
        places.update(chosen)
        for place in chosen:
            fates["mask" if seen[place] == MASK else "same" if seen[place] == original[place] else "other"] += 1
            replacements.add(seen[place])
    assert replacements == set(range(MASK, len(VOCABULARY)))
    shares = {fate: count / fates.total() for fate, count in fates.items()}
    assert shares == pytest.approx({"mask": 0.8, "same": 0.1, "other": 0.1}, abs=0.012)
    assert max(places.values()) < 1.35 * min(places.values())


def test_unknown_tokens_and_the_name_of_a_special_token_are_not_control_tokens(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["zebra [MASK] cat"])
    ((_, original, chosen),) = chunks(data(path, mlm_probability=1.0).train_dataloader())
    assert original == (CLS, 1, 1, 1, 1, VOCABULARY["cat"], SEP)
    assert chosen == [5]


def test_training_masks_are_new_each_epoch_and_follow_the_seed(folder):
    loader = data(folder, shuffle=False).train_dataloader()
    first, second = chunks(loader), chunks(loader)
    assert [original for _, original, _ in first] == [original for _, original, _ in second]
    assert sum(a[2] == b[2] for a, b in zip(first, second, strict=True)) <= 1
    assert chunks(data(folder, shuffle=False, num_workers=2).train_dataloader()) == first
    assert chunks(data(folder, shuffle=False, seed=1).train_dataloader()) != first


@pytest.mark.parametrize("settings", [{"val_size": 9}, {"whole_word_mask": True, "val_size": 9}])
def test_validation_masks_never_change(folder, settings):
    loader = data(folder, **settings).val_dataloader()
    assert chunks(loader) == chunks(loader) == chunks(data(folder, batch_tokens=42, **settings).val_dataloader())
    assert 9 <= len(chunks(loader)) < 9 + CHUNKS_OF_A_FILE


@pytest.mark.parametrize("tokenizer", [BertTokenizer(VOCABULARY), "bytes"])
def test_whole_words_are_chosen_whole(tmp_path, tokenizer):
    text = " ".join(f"cats satting. 猫狗 {number}" for number in range(100, 130))
    ours = data(
        write_jsonl(tmp_path / "a.jsonl", [text]),
        tokenizer=tokenizer,
        mask_token="<mask>",
        whole_word_mask=True,
        max_length=4096,
    )
    ((_, original, chosen),) = chunks(ours.train_dataloader())
    offsets = ours.tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
    covered = {index for place in chosen for index in range(*offsets[place])}
    words = [set(range(*word.span())) for word in re.finditer(r"[a-z0-9]+|\S", text)]
    assert all(word <= covered or not word & covered for word in words)
    assert len(chosen) == pytest.approx(0.3 * len(original), abs=2)
    assert any(
        word <= covered and not following & covered for word, following in zip(words[3::6], words[4::6], strict=True)
    )


def test_a_vowel_sign_does_not_end_a_word(tmp_path):
    word = "किताब"
    path = write_jsonl(tmp_path / "a.jsonl", [" ".join([word] * 20)])
    ours = data(path, tokenizer="bytes", mask_token="<mask>", whole_word_mask=True, max_length=512)
    ((_, original, chosen),) = chunks(ours.train_dataloader())
    assert set(bytes(original[place] for place in chosen).decode().split()) == {word}


def test_a_quota_of_five_times_a_source_repeats_it_and_shares_no_chunk_with_validation(folder, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", documents(100, seed=1))
    size = data(other).report()["records_kept"]
    ours = data([Source(folder, quota=20), Source(other, quota=5 * size)], val_size=25)
    trained = Counter(original for _, original, _ in chunks(ours.train_dataloader()))
    held_out = {original for _, original, _ in chunks(ours.val_dataloader())}
    assert trained.total() == 20 + 5 * size
    assert max(trained.values()) > 5, "some of the small source must be held out"
    assert 25 <= len(held_out) < 25 + CHUNKS_OF_A_FILE
    assert not held_out & trained.keys()


def test_a_copy_of_a_file_adds_no_chunk(folder):
    before = data(folder).report()
    (folder / "3 copy.txt").write_bytes((folder / "3.txt").read_bytes())
    after = data(folder).report()
    assert (after["tokens"], after["dropped"]) == (before["tokens"], {"duplicate": 1})


def letters_of(loader):
    return Counter(chr(token) for _, original, _ in chunks(loader) for token in original if token != ord(" "))


def spelled(train, **settings):
    return data(train, tokenizer="bytes", mask_token="<mask>", max_length=16, **settings)


@pytest.mark.parametrize("dedup", [True, False])
@pytest.mark.parametrize("window_size", [700, "1MB"])
@pytest.mark.parametrize("whole_word_mask", [False, True])
def test_copies_in_other_shards_and_sources_are_trained_once_and_never_leak(
    tmp_path, dedup, window_size, whole_word_mask
):
    """Each document repeats a letter of its own, so a token tells where it came from."""
    texts = [letter * (20 + number) for number, letter in enumerate(ascii_letters)]
    first = write_jsonl(tmp_path / "a.jsonl", texts)
    second = Source(write_jsonl(tmp_path / "b.jsonl", texts[::-1]), name="b")
    ours = spelled([first, second], val_size=12, dedup=dedup, window_size=window_size, whole_word_mask=whole_word_mask)
    trained, held_out = letters_of(ours.train_dataloader()), letters_of(ours.val_dataloader())
    assert held_out
    assert held_out == {text[0]: len(text) for text in texts if text[0] in held_out}
    assert trained == {text[0]: len(text) * (1 if dedup else 2) for text in texts if text[0] not in held_out}


@pytest.mark.parametrize("dedup", [True, False])
def test_a_source_that_is_one_long_document_gives_only_its_start_and_so_do_its_copies(tmp_path, dedup):
    sources = []
    for name, text in {"a": "a" * 64 + "b" * 500, "c": "c" * 32 + "d" * 250, "copy": "a" * 64 + "b" * 500}.items():
        sources.append(Source(write_jsonl(tmp_path / f"{name}.jsonl", [text]), name=name))
    ours = spelled(sources, val_size=6, dedup=dedup, shuffle=False)
    assert letters_of(ours.val_dataloader()) == {"a": 64, "c": 32}
    assert letters_of(ours.train_dataloader()) == {"b": 500 if dedup else 1000, "d": 250}


def test_the_plan_counts_the_masks_of_chunks_with_unknown_tokens_and_drops_those_with_none(tmp_path):
    texts = [f"{text} {'zebra ' * (number % 5 * 9)}" for number, text in enumerate(TEXTS[:60])]
    ours = data(write_jsonl(tmp_path / "a.jsonl", texts * 2), max_length=12, val_size=5)
    for batch in [*ours.train_dataloader(), *ours.val_dataloader()]:
        assert batch["batch_info"].micro_batch.targets == (batch["labels"] != -100).sum() > 0
    assert ours.report()["dropped"]["nothing to predict"] > 0


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (None, {}, "texts holds no"),
        (b" \n", {}, r"No record of .*texts"),
        ("猫と犬が走る。".encode("shift_jis") * 9, {}, r"texts/a\.txt.*encoding"),
        (b"cat", {"tokenizer": "bytes"}, 'tokenizer "bytes" has no mask token'),
        (b"cat sat", {"val_size": 1}, "val_size is 1, but train has only 1"),
        (b"cat", {"max_length": 2}, "max_length is 2"),
        (b"cat", {"mlm_probability": 0}, "mlm_probability is 0"),
    ],
)
def test_what_cannot_be_trained_on_is_named(tmp_path, content, settings, message):
    (tmp_path / "texts").mkdir()
    if content is not None:
        (tmp_path / "texts" / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        data(tmp_path / "texts", **settings).report()
