"""Models that have a published chat template and its markup, and say what a test tells them to."""

import ctypes as c
import functools
import json
import random
import re
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import jinja2.ext
import jinja2.sandbox
import library
import numpy as np
from byte_models import spell
from conftest import finish_gguf

TOKEN, CHOICE_END, REASONING, CALL_START, ARGUMENTS, CALL_END = 1, 2, 5, 6, 7, 8
FINISHES = ["stop", "stop string", "length", "context", "calls"]
NONE, REQUIRED = 1, 2
ALPHABET = spell(bytes(range(256)))


@dataclass(frozen=True)
class Family:
    """Its tokens, as the publisher's tokenizer has them. The first of `stops` is EOS."""

    file: str
    stops: str
    turns: str  # control tokens of the prompt alone
    controls: str = ""  # control tokens that replies hold
    added: str = ""  # tokens that replies hold, and that are text too
    reasons: bool = False
    parallel: bool = True
    speaks_before_calls: bool = True


TAGS = "<think> </think> <tool_call> </tool_call>"
CHATML = {"stops": "<|im_end|>", "turns": "<|im_start|>", "added": TAGS}
FAMILIES = {
    "qwen2.5": Family("Qwen-Qwen2.5-7B-Instruct", **CHATML),
    "qwen3": Family("Qwen-Qwen3-0.6B", **CHATML, reasons=True),
    "qwen3-coder": Family("Qwen3-Coder", **CHATML),
    "qwen3.5": Family("Qwen3.5-4B", **CHATML, reasons=True),
    "granite": Family(
        "ibm-granite-granite-4.0", "<|end_of_text|>", "<|start_of_role|> <|end_of_role|>", "", TAGS
    ),
    "glm": Family(
        "GLM-4.7-Flash",
        "<|observation|>",
        "<|user|> <|assistant|>",
        added=TAGS + " <arg_key> </arg_key> <arg_value> </arg_value>",
        reasons=True,
    ),
    "llama3": Family(
        "meta-llama-Llama-3.1-8B-Instruct",
        "<|eot_id|> <|eom_id|>",
        "<|start_header_id|> <|end_header_id|>",
        "<|python_tag|>",
        parallel=False,
        speaks_before_calls=False,
    ),
    "mistral-nemo": Family(
        "mistralai-Mistral-Nemo-Instruct-2407",
        "</s>",
        "[INST] [/INST]",
        "[TOOL_CALLS]",
        speaks_before_calls=False,
    ),
    "ministral": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "</s>",
        "[INST] [/INST]",
        "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
        reasons=True,
    ),
    "gemma4": Family(
        "google-gemma-4-31B-it",
        "<turn|> <|tool_response>",
        "<|turn> <|think|>",
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        reasons=True,
        speaks_before_calls=False,
    ),
    "harmony": Family(
        "openai-gpt-oss-120b",
        "<|return|> <|call|>",
        "",
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        reasons=True,
        parallel=False,
        speaks_before_calls=False,
    ),
}


@functools.cache
def jinja2_template(source):
    """With the settings that transformers uses."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["strftime_now"] = str
    return environment.from_string(source)


def spell_piece(piece):
    return "".join(ALPHABET[byte] for byte in piece)


def write_model(path, template, vocabulary, kinds, eos):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(1 << 17)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([p.decode() if p in kinds else spell_piece(p) for p in vocabulary])
    writer.add_token_types([int(kinds.get(p, gguf.TokenType.NORMAL)) for p in vocabulary])
    writer.add_token_merges([spell(b"\0") + " " + spell(b"\0")])
    writer.add_eos_token_id(vocabulary.index(eos))
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
    shapes = {"token_embd": (len(vocabulary), 32), "output_norm": 32}
    shapes |= {f"blk.0.{name}_norm": 32 for name in ("attn", "ffn")}
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
        shapes[f"blk.0.{name}"] = (32, 32)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    finish_gguf(writer)


@dataclass
class Reply:
    reasoning: str = ""
    answer: str = ""
    calls: list = field(default_factory=list)  # [name, the arguments' text, whether it ended]
    finish: str = ""
    tokens: list = field(default_factory=list)
    reasoning_tokens: int = 0

    def take(self, event):
        """Also checks the order of events, and that each is whole UTF-8."""
        assert not self.finish
        text = c.string_at(
            c.c_void_p.from_buffer(event, library.Event.text.offset), event.text_length
        )
        text = text.decode()
        if event.kind == REASONING:
            assert not self.calls
            self.reasoning += text
        elif event.kind == CALL_START:
            assert event.call == len(self.calls) and all(ended for *_, ended in self.calls)
            self.calls.append([text, "", False])
        elif event.kind in (ARGUMENTS, CALL_END):
            assert event.call == len(self.calls) - 1 and not self.calls[-1][2]
            self.calls[-1][1:] = self.calls[-1][1] + text, event.kind == CALL_END
        else:
            assert not (text and self.calls)
            self.answer += text
        if event.kind == TOKEN:
            self.tokens.append(event.token)
        if event.kind == CHOICE_END:
            self.finish = FINISHES[event.finish]
        self.reasoning_tokens = event.reasoning_tokens

    @property
    def parts(self):
        assert all(ended for *_, ended in self.calls)
        calls = [(name, json.loads(arguments)) for name, arguments, _ in self.calls]
        return self.reasoning, self.answer, calls


class Speaker:
    """A model of one family, on the scripted back end. Its vocabulary is the bytes, the family's
    tokens and `pieces`. Without `markup_tokens`, it has to spell the markup of its replies out."""

    def __init__(self, family, source, folder: Path, pieces=(), markup_tokens=True, **options):
        self.family, self.source, self.script = family, source, folder / "script"
        controls = f"{family.stops} {family.turns} {family.controls * markup_tokens}".split()
        kinds = {text.encode(): gguf.TokenType.CONTROL for text in controls}
        added = (family.added * markup_tokens).split()
        kinds |= {text.encode(): gguf.TokenType.USER_DEFINED for text in added}
        self.special = re.compile(b"(" + b"|".join(map(re.escape, kinds)) + b")")
        ordinary = [bytes([byte]) for byte in range(256)] + [b"\0\0", *pieces]
        self.vocabulary = list(dict.fromkeys([*ordinary, *kinds]))
        self.ids = {piece: token for token, piece in enumerate(self.vocabulary)}
        self.stop = family.stops.split()[0]
        self.path = folder / "model.gguf"
        write_model(self.path, source, self.vocabulary, kinds, self.stop.encode())
        self.model = library.Model(self.path, "cuda", max_running=8, **options)

    def cut(self, text, seed=None):
        """Markup that has a token gets it. The rest is cut at random, or with no seed into bytes.
        A "¦" is dropped, but keeps the text around it from being one token."""
        generator, tokens = random.Random(seed), []
        for stretch in text.encode().split("¦".encode()):
            for index, part in enumerate(self.special.split(stretch)):
                while part:
                    sizes = range(1, 2 if seed is None else 20)
                    fitting = [part[:size] for size in sizes if part[:size] in self.ids]
                    piece = part if index % 2 else generator.choice([*fitting, fitting[-1]])
                    tokens.append(self.ids[piece])
                    part = part[len(piece) :]
        return tokens

    def will_say(self, text, seed=None, then=None):
        """`then` is a cue, and what the model says instead once its sequence holds that."""
        words = []
        for cue, reply in [*([then] if then else []), ("", text)]:
            self.lines = self.cut(reply + self.stop, seed)
            for tokens in self.cut(cue), self.lines:
                words += [len(tokens), *tokens]
        np.array(words, np.int32).tofile(self.script)

    def refused(self, reply):
        """The first scripted token that a mask kept out, after those that led up to it."""
        for at, (said, scripted) in enumerate(zip(reply.tokens, self.lines, strict=False)):
            if said != scripted:
                return [self.vocabulary[token] for token in self.lines[max(at - 3, 0) : at + 1]]
        return None

    def replies(self, chat, stops=(), biases=None, **settings):
        settings = {"temperature": 0, "max_tokens": 3000, "seed": 1} | settings
        if not isinstance(settings.get("schema", ""), str):
            settings["schema"] = json.dumps(settings["schema"])
        settings = {k: v.encode() if isinstance(v, str) else v for k, v in settings.items()}
        request = self.model.request(chat=json.dumps(chat).encode(), **settings)
        request.prompt = None
        strings = (c.c_char_p * len(stops))(*(stop.encode() for stop in stops))
        request.stops, request.stop_count = c.addressof(strings), len(stops)
        pairs = np.array([(self.ids[k], v) for k, v in (biases or {}).items()], "i4,f4")
        request.biases, request.bias_count = pairs.ctypes.data, len(pairs)
        replies = [Reply() for _ in range(request.choices)]
        for event in self.model.start("lathe_generate", request):
            replies[event.choice].take(event)
        return replies

    def reply(self, text, chat, seed=None, then=None, **settings):
        self.will_say(text, seed, then)
        return self.replies(chat, **settings)[0]


def rendered_turn(family, source, chat, reasoning="", answer="", calls=()):
    """What the template, run by jinja2, has the model write for this turn."""
    message = {"role": "assistant", "content": answer}
    if reasoning and "block['thinking']" in source:
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": answer}]
        message["content"] = parts
    elif reasoning:
        message["thinking" if "message.thinking" in source else "reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": f"abcdefgh{index}", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
    template, stops = jinja2_template(source), family.stops.split()
    variables = chat | {"bos_token": "", "eos_token": stops[0]}
    prompt = template.render(variables, add_generation_prompt=True)
    whole = template.render(variables, messages=[*chat["messages"], message])
    assert whole.startswith(prompt)
    return re.split("|".join(map(re.escape, stops)), whole[len(prompt) :])[0]


def pieces_of(*texts):
    """Runs of bytes from all over the texts, to be tokens that straddle every seam."""
    generator, pieces = random.Random(0), []
    for data in (text.encode() for text in texts):
        for start in range(len(data)):
            pieces += [data[start : start + generator.randint(2, size)] for size in (4, 16)]
    # The tokenizer would take these for control tokens.
    return [piece for piece in pieces if not re.fullmatch(rb"<(\|.*|.*\|)>", piece, re.DOTALL)]
