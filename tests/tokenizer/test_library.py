"""Other Hugging Face tokenizers, built here so that no network is needed."""

import json

import huggingface_hub
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from elastic_gpt.errors import UserError
from elastic_gpt.storage import Folder
from elastic_gpt.tokenizer import BytePairTokenizer, Tokenizer
from elastic_gpt.tokenizer.loading import load_tokenizer

CORPUS = ["the cat sat on the mat", "it's the cat's hat"] * 3
TEXT = "the cat 日本 sat <|endoftext|> </s> on 🙂"


def gpt2_style(special_tokens):
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special_tokens)
    inner.train_from_iterator(CORPUS, trainer)
    return inner


def llama_style():
    names = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "c", "▁c"]
    vocab = {name: token for token, name in enumerate(names)}
    inner = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "c")], byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    inner.add_special_tokens(["</s>"])
    return inner


def wrap(inner):
    return Tokenizer.from_json(inner.to_str().encode())


@pytest.mark.parametrize("make", [lambda: gpt2_style(["<|endoftext|>"]), llama_style])
def test_text_round_trips_and_streams(make):
    tokenizer = wrap(make())
    ids = tokenizer.encode(TEXT)
    assert (tokenizer.end_of_text, tokenizer.padding) == (0, None)
    assert tokenizer.end_of_text not in ids
    assert tokenizer.decode(ids) == TEXT
    assert b"".join(tokenizer.decode_bytes([token]) for token in ids) == TEXT.encode()
    assert tokenizer.encode_documents([TEXT.encode(), b""]).tolist() == [*ids, 0, 0]


def test_a_missing_end_of_text_is_added_and_saved():
    inner = gpt2_style(["<pad>"])
    tokenizer = wrap(inner)
    assert (tokenizer.end_of_text, tokenizer.padding) == (inner.get_vocab_size(), 0)
    restored = Tokenizer.from_json(tokenizer.to_json())
    assert restored.vocab_size == inner.get_vocab_size() + 1
    assert restored.to_json() == tokenizer.to_json()


def test_stored_truncation_and_padding_are_ignored():
    inner = gpt2_style([])
    expected = inner.encode(CORPUS[0]).ids
    inner.enable_truncation(2)
    inner.enable_padding(length=100)
    assert wrap(inner).encode(CORPUS[0]) == expected


def test_our_file_with_any_edit_goes_to_the_library():
    document = json.loads(BytePairTokenizer([]).to_json())
    document["normalizer"] = {"type": "Lowercase"}
    assert Tokenizer.from_json(json.dumps(document).encode()).encode("A") == [ord("a")]


def test_a_tokenizer_that_loses_text_is_pointed_out(tmp_path, capsys):
    tokenizers.Tokenizer(models.WordLevel({"?": 0}, "?")).save(str(tmp_path / "tokenizer.json"))
    load_tokenizer(str(tmp_path))
    assert "this tokenizer changes text" in capsys.readouterr().err


@pytest.mark.parametrize("data", [b"", b"[]", b'{"model": {}}', b"\xff"])
def test_anything_else_is_refused(data):
    with pytest.raises(UserError, match="Hugging Face's format"):
        Tokenizer.from_json(data)


def test_loading_from_a_file_a_folder_a_url_or_the_hub(tmp_path, monkeypatch):
    data = BytePairTokenizer([(97, 98)]).to_json()
    url = f"memory://{tmp_path.name}"
    for place in (tmp_path, url):
        Folder(place).publish("tokenizer.json", data)
    hub = {"someone/model": tmp_path}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name: hub[repo] / name)

    for name in (tmp_path, tmp_path / "tokenizer.json", url, f"{url}/tokenizer.json", *hub):
        assert load_tokenizer(str(name)).to_json() == data
    with pytest.raises(UserError, match="there is no tokenizer at"):
        load_tokenizer(str(tmp_path / "missing"))
    with pytest.raises(UserError, match="Hub did not supply its tokenizer"):
        load_tokenizer("someone/else")
