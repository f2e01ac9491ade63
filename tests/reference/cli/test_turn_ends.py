"""Where a prompt and a reply end, in fine-tunes as their trainers leave them."""

import pytest
from byte_models import write_model
from scripted import staged
from serving import chat_pieces, serve, user
from tiny_models import make_model, save_model, tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer


def template(end, start="<|im_start|>"):
    turn = start + "{{ m.role }}\n{{ m.content }}" + end + "\n"
    opener = "{% if add_generation_prompt %}" + start + "assistant\n{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}" + opener


# Each model's EOS is <|im_end|>. Its settings, and what it says between "Hi" and "junk".
ENDS = {
    "gemma": ({"controls": ["<eos>"]}, "<eos>"),
    "mistral": ({"controls": ["</s>"]}, "</s>"),
    "undeclared": ({"controls": ["[DONE]"], "template": template(" [DONE]")}, "[DONE]"),
    "added": ({"added": ["<over>"], "template": template("<over>")}, "<over>"),
    "next-turn": ({"controls": ["<|a|>"], "template": template("", "<|a|>")}, "<|a|>"),
    "spelled": ({"template": template("<|my_end|>")}, "<|my_end|>"),
}
TEXTS = {
    "html": ({"added": ["</s>"]}, "</s>"),
    "prose": ({"template": template("\n", "### ")}, "\n\n### user"),
    "tag": ({"template": template("</p>", "<p>")}, "</p>"),
    "nearly": (ENDS["spelled"][0], "<|my_end"),
}


@pytest.fixture
def stage(name, tmp_path):
    path = write_model(tmp_path / "model.gguf", **(ENDS | TEXTS)[name][0])
    with staged(tmp_path, path, "--alias", "model") as stage:
        yield stage


@pytest.mark.parametrize("name", ENDS)
def test_a_reply_ends_with_its_turn(stage, name):
    stage.script(f"Hi{ENDS[name][1]}junk<|im_end|>")
    for dialect in ("openai", "anthropic", "ollama"):
        assert "".join(chat_pieces(stage.server, dialect, "model", user("Go"), True)) == "Hi"
    body = {"model": "model", "messages": user("Go"), "max_tokens": 32}
    assert stage.server.json("/v1/messages", body)["stop_reason"] == "end_turn"


@pytest.mark.parametrize("name", TEXTS)
def test_what_may_be_part_of_an_answer_does_not_end_it(stage, name):
    text = f"Hi{TEXTS[name][1]} more"
    stage.script(text + "<|im_end|>")
    assert "".join(chat_pieces(stage.server, "openai", "model", user("Go"), True)) == text


@pytest.mark.parametrize("name", ["spelled"])
def test_ignore_eos_goes_past_an_end_that_is_spelled_out(stage):
    stage.script("Hi<|my_end|>junk")
    text = stage.server.complete("Go", ignore_eos=True, max_tokens=16)
    assert text == "Hi<|my_end|>junk"


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_eos_ends_a_text_to_embed_but_not_one_to_continue(lathe, tmp_path, form):
    path = save_model(make_model("llama"), tmp_path / "model")
    trained = AutoTokenizer.from_pretrained(path)
    trained.backend_tokenizer.post_processor = TemplateProcessing(
        single="$A <|im_end|>", special_tokens=[("<|im_end|>", trained.eos_token_id)]
    )
    trained.save_pretrained(path)
    if form == "gguf":
        lathe("convert", path, path := tmp_path / "model.gguf")
    words = tokenizer().encode("It was")
    framed = trained.encode("It was")
    assert framed == [*words, trained.eos_token_id]
    with serve(path, "--alias", "m", "--device", "cpu") as server:
        assert server.json("/tokenize", {"prompt": "It was"})["tokens"] == framed
        usage = server.json("/v1/embeddings", {"model": "m", "input": "It was"})["usage"]
        assert usage["prompt_tokens"] == len(framed)
        raw = {"model": "m", "prompt": "It was", "raw": True, "stream": False}
        reply = server.json("/api/generate", raw | {"options": {"num_predict": 1}})
        assert reply["prompt_eval_count"] == len(words)
        continued = server.complete(words, max_tokens=6)
        assert server.complete("It was", max_tokens=6) == continued
        assert server.complete(framed, max_tokens=6) != continued
    greedy = ["--raw", "--device", "cpu", "--temperature", 0, "--repeat-penalty", 1, "-n", 6]
    assert lathe("run", path, *greedy, "It was").stdout.strip() == continued.strip()
