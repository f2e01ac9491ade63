"""A server whose models say what a test tells them to, through tests/scripted/scripted_backend.c.
The template, the masks, the reply parser and the dialects are the real ones."""

from array import array
from contextlib import contextmanager

from conftest import BUILD
from serving import serve

SCRIPTED_DEVICE = {"LATHE_CUDA_PLUGIN": BUILD / "liblathe-scripted.so"}

# Calls and reasoning in Qwen3's markup, with every setting shown so that a test can read it back.
CALLING_TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call a function as <tool_call>{"name": ..., "arguments": {...}}</tool_call>.
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content or '' }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if reasoning_effort %}<|im_start|>system
Effort: {{ reasoning_effort }}<|im_end|>
{% endif %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}{% endif %}"""
QWEN_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FAILURE = "\x01"  # in a reply: the device fails here


class Stage:
    def __init__(self, server, folder):
        self.server, self.model = server, None
        self.script_path, self.transcript_path = folder / "script", folder / "transcript"
        self.pause_path = folder / "pause"

    def tokens(self, text):
        body = {"model": self.model, "content": text}
        return [
            -1 if t == ord(FAILURE) else t for t in self.server.json("/tokenize", body)["tokens"]
        ]

    def script(self, reply, after=None, model="model"):
        """`after` maps cues to other replies. The first that occurs in a conversation applies."""
        self.model, words = model, array("i")
        for pair in [*(after or {}).items(), ("", reply)]:
            for tokens in map(self.tokens, pair):
                words.extend([len(tokens), *tokens])
        # A step of an abandoned request may be reading the old one.
        self.script_path.with_suffix(".new").write_bytes(words.tobytes())
        self.script_path.with_suffix(".new").replace(self.script_path)
        self.transcript_path.unlink(missing_ok=True)

    def transcript(self):
        """The last prompt whose reply ran to its end, with that reply but for its last token."""
        tokens = array("i", self.transcript_path.read_bytes()).tolist()
        return self.server.json("/detokenize", {"model": self.model, "tokens": tokens})["prompt"]


@contextmanager
def staged(folder, *arguments, **env):
    names = ["FILE", "TRANSCRIPT", "PAUSE"]
    files = ["script", "transcript", "pause"]
    env |= {f"SCRIPT_{name}": folder / file for name, file in zip(names, files, strict=True)}
    with serve(*arguments, "--device", "cuda", env=SCRIPTED_DEVICE | env) as server:
        yield Stage(server, folder)
