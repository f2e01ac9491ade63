"""The files beside tokenizer.json, against what transformers makes of the same folder."""

import json

import pytest
from library import LatheError
from text_support import CONTROL, FRAME, LatheTokenizer, byte_level_tokenizer
from tiny_models import edit_json, make_model, save_model
from tokenizers import AddedToken
from transformers import AutoTokenizer

TEXT = "a <old> b <new> c <newer> d <pad> e <image> f <s> g </s> h <end> i  quick fox"
TEMPLATE = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}"
MESSAGES = [{"role": "user", "content": "Hi"}]
FAR = 5000  # an id well past the vocabulary's end


def token(content, **flags):
    return {"content": content, "normalized": False, "lstrip": False, "rstrip": False} | flags


def config(**settings):
    return {"tokenizer_config.json": settings}


def decoder(*tokens, **settings):
    listed = {str(FAR - i): each for i, each in enumerate(tokens)}
    return config(added_tokens_decoder=listed, **settings)


SPECIAL_MAP = {
    "special_tokens_map.json": {"eos_token": token("<end>", lstrip=True), "pad_token": "<pad>"}
}
ADDED_FILE = {"added_tokens.json": {"<newer>": FAR + 1, "<new>": FAR, "<old>": 7}}
FOLDERS = {
    "new ids follow on, in the listed order": decoder(token("<new>"), token("<newer>")),
    "the configuration changes flags": decoder(token("<old>", lstrip=True, rstrip=True)),
    "the configuration makes a token special": decoder(token("<old>", special=True)),
    "a word of the vocabulary is added": decoder(token("ox")),
    "added_tokens.json": ADDED_FILE,
    "added_tokens.json with a special one": ADDED_FILE | config(pad_token="<newer>"),
    "the map overrules the configuration": SPECIAL_MAP,
    "older files give way to added_tokens_decoder": SPECIAL_MAP | ADDED_FILE | decoder(),
    "a named token is new": config(pad_token="<pad>", unk_token="<new>"),
    "a named token has flags": config(pad_token=token("<pad>", rstrip=True, __type="AddedToken")),
    "additional_special_tokens": config(additional_special_tokens=["<newer>", "<old>", "<new>"]),
    "extra_special_tokens": config(extra_special_tokens=["<newer>", "<new>"], pad_token="<pad>"),
    "extra_special_tokens by name": config(extra_special_tokens={"image_token": "<image>"}),
    "extra tokens in the map": {
        "special_tokens_map.json": {"additional_special_tokens": ["<new>"]}
    },
    "a token of the model's own": config(image_token="<image>", extra_special_tokens=["<new>"]),
    "the post-processor overrules add_bos_token": config(add_bos_token=True, add_eos_token=True),
    "templates in a list": config(chat_template=[{"name": "default", "template": "listed"}]),
    "templates by name": config(chat_template={"default": "named", "rag": "other"}),
    "a template's own file": {"chat_template.jinja": "{{ eos_token }} filed\n"},
}


@pytest.mark.parametrize("files", FOLDERS.values(), ids=FOLDERS)
def test_as_in_transformers(files, tmp_path):
    base = byte_level_tokenizer("qwen2")
    base.add_tokens([AddedToken("<old>", normalized=False)])
    base.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"bos_token": "<s>", "eos_token": "</s>"} | files.get("tokenizer_config.json", {})
    for name, contents in (files | config(**settings)).items():
        text = contents if isinstance(contents, str) else json.dumps(contents)
        (tmp_path / name).write_text(text)

    theirs, ours = AutoTokenizer.from_pretrained(tmp_path), LatheTokenizer(tmp_path)
    assert ours.encode(TEXT, CONTROL | FRAME) == theirs.encode(TEXT)
    assert ours.encode(TEXT, FRAME) == theirs.encode(TEXT, split_special_tokens=True)
    assert ours.render(messages=MESSAGES) == theirs.apply_chat_template(MESSAGES, tokenize=False)


def test_a_message_cannot_spell_an_eos_that_was_added_as_text(tmp_path):
    base = byte_level_tokenizer("qwen2")
    base.add_tokens(["<end>"])
    base.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    ours, end = LatheTokenizer(tmp_path), base.token_to_id("<end>")
    assert ours.encode("<end>") == [end]
    assert end not in ours.encode("<end>", flags=0)


def test_an_id_that_is_no_number_is_refused(tmp_path):
    byte_level_tokenizer("qwen2").save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "added_tokens.json").write_text('{"<new>": "7"}')
    with pytest.raises(LatheError, match='the id of "<new>" is not a number'):
        LatheTokenizer(tmp_path)


def test_a_pad_token_that_the_weights_have_no_row_for(lathe, tmp_path):
    folder = save_model(make_model("llama"), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", pad_token="<pad>")
    lathe("convert", folder, tmp_path / "model.gguf")
    for path in (folder, tmp_path / "model.gguf"):
        lathe("run", path, "--device", "cpu", "-n", 2, "Hello")


def test_a_models_own_named_tokens_survive_convert(lathe, tmp_path):
    source = save_model(make_model("llama"), tmp_path / "saved")
    theirs = AutoTokenizer.from_pretrained(source, image_token="<|im_start|>")
    theirs.chat_template = TEMPLATE
    theirs.save_pretrained(source)
    expected = theirs.apply_chat_template(MESSAGES, tokenize=False)
    assert expected.endswith("|<|im_start|>")
    for output in (tmp_path / name for name in ["a.gguf", "b.apr", "c.gguf", "back"]):
        lathe("convert", source, output)
        assert LatheTokenizer(output).render(messages=MESSAGES) == expected
        source = output
    assert AutoTokenizer.from_pretrained(source).image_token == "<|im_start|>"
