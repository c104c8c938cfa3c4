"""GPT-2's and Qwen2's split rules in the C++ core, with the tokenizers library as the judge."""

import json
import random
import runpy
from functools import partial
from pathlib import Path

import pytest
import tokenizers

from elastic_gpt.errors import UserError
from elastic_gpt.tokenizer import BytePairTokenizer, Tokenizer, bpe
from elastic_gpt.tokenizer.json_format import spelled_bytes
from elastic_gpt.tokenizer.splits import PATTERNS, next_cut
from tests.tokenizer import reference
from tests.tokenizer.texts import random_unicode

EXT = Path(__file__).parents[2] / "ext"
MARKERS = ["<|endoftext|>", "<|padding|>", "<|end"]
every_rule = pytest.mark.parametrize("split", PATTERNS)


def learn(texts, split, vocab_size=bpe.MAX_VOCAB_SIZE, threads=None):
    """By default until every chunk is one token, so that the ids show every boundary."""
    batch = [text.encode() for text in texts]
    return BytePairTokenizer.learn([batch], vocab_size, threads, split=split)


def library_twin(tokenizer):
    return tokenizers.Tokenizer.from_str(tokenizer.to_json().decode())


def library_chunks(twin, data):
    return [spelled_bytes(name) for name, _ in twin.pre_tokenizer.pre_tokenize_str(data.decode())]


def chunks(tokenizer, text):
    return [tokenizer.decode_bytes([token]) for token in tokenizer.encode(text)]


def assert_split_as_by_the_library(texts, split):
    tokenizer = learn(texts, split)
    twin = library_twin(BytePairTokenizer([], split))
    for text in texts:
        assert chunks(tokenizer, text) == library_chunks(twin, text.encode()), ascii(text)


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("gpt2", "It|'s| 2024|,| I|'|M| (|né|):|\n\n  | 日本|。|語"),
        ("qwen2", "It|'s| |2|0|2|4|,| I|'M| (|né|):\n\n|  | 日本|。語"),
    ],
)
def test_a_worked_example(split, expected):
    text = expected.replace("|", "")
    assert chunks(learn([text], split), text) == expected.encode().split(b"|")


@every_rule
def test_random_unicode_is_split_as_by_the_library(split):
    assert_split_as_by_the_library([random_unicode(seed) for seed in range(4000)], split)


@pytest.mark.slow
@every_rule
@pytest.mark.parametrize("plane", range(17))
def test_every_character_is_split_as_by_the_library(plane, split):
    codes = [code for code in range(plane << 16, (plane + 1) << 16) if not 0xD800 <= code < 0xE000]
    assert_split_as_by_the_library(["".join(f"a{c}1{c}!{c}'{c}x" for c in map(chr, codes))], split)


@pytest.mark.slow
def test_the_unicode_table_is_what_the_installed_library_gives():
    table = runpy.run_path(str(EXT / "make_unicode_table.py"))["table"]()
    assert table == (EXT / "unicode_table.h").read_text()


@every_rule
def test_learning_and_encoding_agree_with_the_reference(split):
    texts = [random_unicode(seed, 30) for seed in range(40)]
    tokenizer = learn(texts[:30], split, bpe.MIN_VOCAB_SIZE + 80)
    rule = partial(library_chunks, library_twin(tokenizer))
    assert tokenizer.merges == reference.learn([text.encode() for text in texts[:30]], 80, rule)
    for text in texts:
        assert tokenizer.encode(text) == reference.encode(text.encode(), tokenizer.merges, rule)


@every_rule
def test_the_file_gives_the_same_ids_here_and_in_the_library(split):
    texts = [random_unicode(seed, extra=MARKERS) for seed in range(600)]
    learned = learn(texts[:300], split, 1000)
    tokenizer, twin = Tokenizer.from_json(learned.to_json()), library_twin(learned)
    assert tokenizer.special_tokens == {"<|padding|>": 998, "<|endoftext|>": 999}
    for ours, as_text in ((tokenizer.with_special_tokens(), False), (tokenizer, True)):
        twin.encode_special_tokens = as_text
        assert ours.to_json() == learned.to_json()
        for text in texts:
            assert ours.encode(text) == twin.encode(text).ids
            assert ours.decode(ours.encode(text)) == text


@every_rule
def test_transformers_reads_the_file_alike(split, tmp_path):
    import transformers

    texts = [random_unicode(seed, extra=MARKERS) for seed in range(200)]
    tokenizer = learn(texts, split, 1000)
    (tmp_path / "tokenizer.json").write_bytes(tokenizer.to_json())
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(texts)["input_ids"] == list(map(tokenizer.with_special_tokens().encode, texts))
    as_text = theirs(texts, split_special_tokens=True)["input_ids"]
    assert as_text == list(map(tokenizer.encode, texts))
    assert theirs.batch_decode(as_text) == texts


@every_rule
def test_a_cut_changes_no_id_even_if_only_the_beginning_was_seen(split):
    texts = [random_unicode(seed, extra=MARKERS) for seed in range(1500)]
    plain = learn(texts, split)
    reading = plain.with_special_tokens()
    generator, cuts = random.Random(0), 0
    for tokenizer, find in ((plain, partial(next_cut, split=split)), (reading, reading.next_cut)):
        for data in map(str.encode, texts):
            start = generator.randint(0, len(data))
            seen = data[: start + generator.randrange(30)]
            if (cut := find(seen, start)) < len(seen):
                cuts += 1
                parts = tokenizer.encode(data[:cut].decode()) + tokenizer.encode(
                    data[cut:].decode()
                )
                assert cut >= start
                assert parts == tokenizer.encode(data.decode())
    assert cuts > 1000


@every_rule
def test_chinese_is_cut_and_split_at_its_punctuation(split):
    text = "今天天气很好，我们去公园。" * 400
    assert next_cut(text.encode(), 1, split) == len("今天天气很好".encode())
    assert max(map(len, chunks(learn([text], split), text))) <= len("。今天天气很好".encode())


@every_rule
def test_threads_and_long_documents_change_nothing(split):
    text = "".join(random_unicode(seed, extra=MARKERS) for seed in range(2000))
    tokenizer = learn([text], split, 1000, threads=3)
    assert tokenizer.merges == learn([text], split, 1000, threads=1).merges
    ids = tokenizer.with_special_tokens().encode_documents([text.encode()], threads=3)
    assert ids[:-1].tolist() == library_twin(tokenizer).encode(text).ids


@every_rule
def test_bytes_that_are_not_utf8_round_trip(split):
    documents = [random.Random(seed).randbytes(300) for seed in range(50)]
    tokenizer = BytePairTokenizer.learn([documents], 400, split=split)
    for data in documents:
        assert tokenizer.decode_bytes(tokenizer.encode_documents([data])[:-1]) == data


def test_an_unknown_rule_is_refused():
    with pytest.raises(UserError, match="--split must be gpt2 or qwen2, not 'llama'"):
        BytePairTokenizer.learn([], 300, split="llama")
