"""Writes each fuzz target's first inputs to FOLDER/NAME/, and its words to FOLDER/NAME.dict."""

import argparse
import base64
import json
import math
import random
import re
import struct
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "tests/reference"
TEMPLATES = ROOT.parent / "shared/data/chat-templates"
sys.path.insert(0, str(REFERENCE))

# A target's dictionary is the short string literals of the code that it reaches.
MODEL_SOURCES = ["formats/**/*.c", "models/*.c", "quant/*.c", "plan/weight.c"]
SOURCES = {
    "gguf": [*MODEL_SOURCES, "text/tokenizer/gguf.c"],
    "apr": ["formats/apr/*.c", "text/tokenizer/gguf.c"],
    "safetensors": MODEL_SOURCES,
    "header": ["hub/headers.c"],
    "tokenizer": ["text/tokenizer/*.c"],
    "jinja": ["text/jinja/*.c"],
    "gotemplate": ["text/gotemplate/*.c"],
    "disk": ["engine/cache/disk/store.c"],
    "modelfile": ["hub/modelfile.c"],
    "adapter": ["models/lora*.c"],
    "schema": ["text/grammar/*.c"],
    "reply": ["text/reply/*.c"],
    "request": ["server/*.c", "text/chat/*.c", "text/grammar/keywords.c"],
}
EDGES = "0 -1 1e308 1e-320 NaN 65536 2147483647 4294967296 9223372036854775807 null true [] {}"
ESCAPES = r"\u0000 \ud800 \u00e9 (?: (?= (?! {2,9} \p{L} [^ {{ }} {% %} é 😀"


def dictionary(patterns):
    code = "".join(p.read_text() for each in patterns for p in sorted((ROOT / "src").glob(each)))
    words = {*re.findall(r'"([^"\\\s]{2,40})"', re.sub("#include.*", "", code))}
    words |= {*EDGES.split(), *ESCAPES.split()}
    return "".join('"' + "".join(rf"\x{b:02x}" for b in w.encode()) + '"\n' for w in sorted(words))


def packed(files):
    """A folder as fuzz_unpack reads it."""
    texts = {
        name: text if isinstance(text, str) else json.dumps(text, separators=(",", ":"))
        for name, text in files.items()
    }
    return "".join(f"\f{name}\n{text}" for name, text in texts.items())


# ---- Models. The targets supply the weights' bytes ----


def gguf_header(path):
    import gguf

    return path.read_bytes()[: gguf.GGUFReader(path).data_offset]


def folder_headers(folder):
    files = {path.name: json.loads(path.read_text()) for path in folder.glob("*config.json")}
    files.pop("tokenizer_config.json", None)
    for path in folder.glob("*.safetensors.index.json"):
        files[path.name] = json.loads(path.read_text())
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            files[path.name] = file.read(struct.unpack("<Q", file.read(8))[0]).decode().strip()
    return packed(files)


def family_seeds(scratch):
    """Every design that the tests know, as a folder and as GGUF. This takes torch."""
    import gguf_files
    import tiny_models

    small = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    for variant, settings in (tiny_models.VARIANTS | tiny_models.DESIGNS).items():
        changes = small | {"num_key_value_heads": 1}
        if "vocab_size_per_layer_input" in settings:
            changes["vocab_size_per_layer_input"] = small["vocab_size"]
        folder = scratch / variant
        tiny_models.make_model(variant, **changes).save_pretrained(folder)
        yield "safetensors", folder_headers(folder)
        tokenizer = {"model": {"type": "BPE", "vocab": VOCABULARY, "merges": MERGES}}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": []}))
        yield "gguf", gguf_header(gguf_files.write_gguf(folder, scratch / "model.gguf", "Q8_0"))


LLAMA_TENSORS = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "layers.0.input_layernorm": "blk.0.attn_norm",
    "layers.0.post_attention_layernorm": "blk.0.ffn_norm",
    **{f"layers.0.self_attn.{x}_proj": f"blk.0.attn_{x}" for x in "qkv"},
    "layers.0.self_attn.o_proj": "blk.0.attn_output",
    **{f"layers.0.mlp.{x}_proj": f"blk.0.ffn_{x}" for x in ["gate", "up", "down"]},
}
WIDTH = 64


def llama_folder(quantization=None, quantised=None):
    """`quantised` replaces one matrix: it maps each part's ending to a type and a shape."""
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], WIDTH)
    config |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": True, "max_position_embeddings": 64}
    config["quantization_config"] = quantization
    header, end = {}, 0
    for name in LLAMA_TENSORS:
        parts = {"weight": ("BF16", WIDTH) if "norm" in name else ("BF16", WIDTH, WIDTH)}
        for ending, (kind, *shape) in (
            quantised if quantised and "down" in name else parts
        ).items():
            size = int(re.search(r"\d+", kind)[0]) // 8 * math.prod(shape)
            entry = {"dtype": kind, "shape": shape, "data_offsets": [end, end := end + size]}
            header[f"model.{name}.{ending}"] = entry
    return config, header


def quantised_seeds():
    def method(name, **settings):
        return {"quant_method": name, "bits": 4, "group_size": 32, **settings}

    def compressed(form, **weights):
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}

    words, halves, fp8 = ("U32", 64, 8), ("F16", 64, 2), ("F8_E4M3", 64, 64)
    columns = {"qzeros": ("I32", 2, 8), "scales": ("F16", 2, 64)}
    packed_ints = {"weight_packed": ("I32", 64, 8), "weight_shape": ("I64", 2)}
    fp4 = {"weight": ("U8", 64, 32), "weight_scale": ("F8_E4M3", 64, 4)}
    for settings, parts in [
        (method("mlx"), {"weight": words, "scales": halves, "biases": halves}),
        (method("mlx", mode="mxfp4"), {"weight": words, "scales": ("U8", 64, 2)}),
        (method("mlx", mode="nvfp4"), {"weight": words, "scales": ("U8", 64, 4)}),
        (method("awq"), {"qweight": ("I32", 64, 8), **columns}),
        (method("gptq", dynamic={"a": {}}), {"qweight": ("I32", 8, 64), **columns}),
        (method("gptq"), {"qweight": ("I32", 8, 64), "g_idx": ("I32", 64), **columns}),
        (method("fp8"), {"weight": fp8, "weight_scale": ("F32", 1), "input_scale": ("F32", 1)}),
        (
            method("fp8", weight_block_size=[48, 128]),
            {"weight": fp8, "weight_scale_inv": ("F32", 2, 1)},
        ),
        (method("modelopt", quant_algo="NVFP4"), fp4 | {"weight_scale_2": ("F32",)}),
        (
            compressed("int-quantized", type="int", num_bits=8, strategy="channel"),
            {"weight": ("I8", 64, 64), "weight_scale": ("BF16", 64, 1)},
        ),
        (
            compressed("pack-quantized", type="int", num_bits=4, group_size=32),
            packed_ints | {"weight_scale": halves, "weight_zero_point": ("I32", 8, 2)},
        ),
    ]:
        config, header = llama_folder(settings, parts)
        data = "00001000" if "g_idx" in parts else "p0000000" if "weight_shape" in parts else "<<"
        yield packed({"config.json": config, "model.safetensors": f"{json.dumps(header)}\n{data}"})


def folder_seeds():
    yield from quantised_seeds()
    config, header = llama_folder()
    yield packed({"config.json": config, "model.safetensors": header})
    yield packed(
        {
            "config.json": config,
            "generation_config.json": {"temperature": 0.5, "top_k": 3, "eos_token_id": [0]},
            "model.safetensors.index.json": {"weight_map": dict.fromkeys(header, "a.safetensors")},
            "a.safetensors": json.dumps(header) + "\n<<",
        }
    )


def gguf_seeds(scratch):
    import gguf
    import numpy as np
    from conftest import finish_gguf

    for model, kind in [
        ("gpt2", "Q8_0"),
        ("llama", "F16"),
        ("gemma4", "Q4_0"),
        ("bert", "F16"),
        ("t5", "F16"),
    ]:
        writer = gguf.GGUFWriter(scratch / "model.gguf", "llama")
        writer.add_block_count(1)
        writer.add_head_count(2)
        for setting in ["context_length", "embedding_length", "feed_forward_length"]:
            getattr(writer, f"add_{setting}")(WIDTH)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_array("general.tags", [["a"], ["b", "c"]])
        writer.add_tokenizer_model(model)
        writer.add_tokenizer_pre("llama-bpe")
        writer.add_token_list(list(VOCABULARY))
        writer.add_token_types([2, 3, 4, 6] + [1] * (len(VOCABULARY) - 4))
        writer.add_token_scores([-float(i) for i in VOCABULARY.values()])
        writer.add_token_merges(MERGES)
        writer.add_unk_token_id(0)
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(1)
        writer.add_chat_template(TEMPLATE)
        for name in LLAMA_TENSORS.values():
            stored = gguf.GGMLQuantizationType["F32" if "norm" in name else kind]
            zeros = np.zeros([WIDTH] if "norm" in name else [WIDTH, WIDTH], np.float32)
            writer.add_tensor(f"{name}.weight", gguf.quantize(zeros, stored), raw_dtype=stored)
        finish_gguf(writer)
        yield gguf_header(scratch / "model.gguf")

    writer = gguf.GGUFWriter(scratch / "model.gguf", "gemma4")
    for name, number in [("ffn_down_exps", 40), ("ffn_up_exps", 43)]:  # NVFP4 and F8_E4M3
        size = 2 * 3 * (36 if number == 40 else 64)
        for ending, shape, kind in [("weight", (2, 3, 64), number), ("scale", (2,), 0)]:
            writer.add_tensor_info(f"blk.0.{name}.{ending}", shape, np.float32, size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    yield (scratch / "model.gguf").read_bytes()


def header_seeds(scratch):
    yield from (seed.replace(b"output_norm", b"rope_factor") for seed in gguf_seeds(scratch))
    names = ["w.weight_shape", "w.g_idx", "w.weight"]
    text = json.dumps({name: {"data_offsets": [8 * i, 8 * i + 8]} for i, name in enumerate(names)})
    yield len(text).to_bytes(8, "little") + text.encode()


def apr_seeds():
    from apr_files import HEADER, Entry, apr_bytes

    shapes = {"architecture": "llama", "num_layers": 1, "n_heads": 2, "rope_type": 0}
    shapes |= {"hidden_size": WIDTH, "ffn_dim": WIDTH}
    kept = {"general.architecture": "llama", "tokenizer.ggml.model": "llama"}
    kept |= {f"llama.{x}_length": WIDTH for x in ["context", "embedding", "feed_forward"]}
    kept |= {"llama.block_count": 1, "llama.attention.head_count": 2}
    kept |= {"llama.attention.layer_norm_rms_epsilon": 1e-5, "tokenizer.ggml.eos_token_ids": [1]}
    words = {"tokenizer.vocabulary": list(VOCABULARY), "tokenizer.merges": MERGES}
    scores = {"tokenizer.scores": [i / -2 for i in VOCABULARY.values()]}
    byte_level = {"tokenizer.model": "gpt2", "tokenizer.pre_type": "qwen2"}
    typed = {key: {"t": "u32", "v": value} for key, value in kept.items()}
    for metadata, has_gguf_names, code, size in [
        (shapes, False, 128, 2304),
        (shapes | {"architecture": "mistral"}, False, 129, 4100),
        (shapes | byte_level | {"chat_template": TEMPLATE}, True, 12, 2304),
        (shapes | {"original_format": "gguf", "tokenizer.token_type": [1] * 20}, False, 12, 9216),
        (scores | {"lathe.gguf": kept, "tied_embeddings": True}, True, 8, 4352),
        (scores | {"gguf.kv": typed}, False, 6, 2816),
    ]:
        entries = {"output.weight": Entry(code, (WIDTH, WIDTH), bytes(size * has_gguf_names))}
        for name, gguf_name in LLAMA_TENSORS.items():
            matrix, norm = Entry(code, (WIDTH, WIDTH), bytes(size)), Entry(1, (WIDTH,), bytes(128))
            chosen = gguf_name if has_gguf_names else f"model.{name}"
            entries[f"{chosen}.weight"] = norm if "norm" in name else matrix
        data = apr_bytes(metadata | words, entries)
        *_, length, index_at, data_at, _ = HEADER.unpack_from(data)
        yield data[: 64 + length] + b"\f" + data[index_at:data_at]


# ---- Text ----

PIECES = (
    "<unk> <s> <think> <0x0A> a b ab Ġ Ġb ▁ ▁b 1 2 Ã © é Ċ <fim_prefix> <fim_suffix> <fim_middle>"
)
VOCABULARY = {piece: index for index, piece in enumerate(PIECES.split())}
MERGES = ["a b", "Ġ b", "▁ b"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}<s>{{ m.role }} {{ m.content }}{% endfor %}<s>"


def tokenizer_seeds():
    def steps(key, *items):
        return {"type": "Sequence", key: [{"type": i} if isinstance(i, str) else i for i in items]}

    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    split = {"type": "Split", "pattern": {"Regex": r" ?\p{L}+|\s+(?!\S)"}, "behavior": "Isolated"}
    frame = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [1]}},
    }
    stages = [
        {"pre_tokenizer": steps("pretokenizers", split, "Digits", "ByteLevel")},
        {"normalizer": steps("normalizers", "NFKC", "Strip", {"type": "Prepend", "prepend": "▁"})},
        {
            "normalizer": replace,
            "decoder": steps("decoders", "Fuse", {"type": "Strip", "start": 1}),
        },
        {"pre_tokenizer": steps("pretokenizers", "Punctuation", "WhitespaceSplit", "Metaspace")},
    ]
    flags = dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized"], True)
    added = [{"id": 1, "content": "<s>", "special": True}, {"id": 2, "content": "<think>", **flags}]
    for index, stage in enumerate(stages):
        model = {"type": "BPE", "vocab": VOCABULARY, "unk_token": "<unk>", "byte_fallback": True}
        model["merges"] = [line.split() for line in MERGES] if index % 2 else MERGES
        config = {"bos_token": "<s>", "eos_token": {"content": "a"}}
        config["added_tokens_decoder"] = {"30": {"content": "<|im_end|>"}}
        config["chat_template"] = [{"name": "default", "template": TEMPLATE}]
        tokenizer = stage | {"model": model, "added_tokens": added, "post_processor": frame}
        files = {"tokenizer.json": tokenizer, "tokenizer_config.json": config}
        if index % 2:  # as older folders have them
            del config["added_tokens_decoder"]
            config |= {"image_token": "<image>", "extra_special_tokens": {"end": "<|im_end|>"}}
            files["added_tokens.json"] = {"<image>": 31, "<think>": 2, "b,": 30}
            named = {"pad_token": {"content": "<pad>", "lstrip": True}}
            files["special_tokens_map.json"] = named | {"additional_special_tokens": ["12"]}
        yield "ab b, <think> 12é<s>\n" + packed(files)
    text = "Ab b, é中\u0301 12<s>\n"
    yield text + packed(
        {"vocab.txt": "[UNK]\n[CLS]\n[SEP]\na\n##b\n,\n", "tokenizer_config.json": {}}
    )
    # A trie of two units, "A" and its leaf, which points to "a".
    units = [0x40 << 10, 3 << 10 | 1 << 8 | ord("A"), 1 << 31]
    charsmap = base64.b64encode(struct.pack("<4I", 12, *units) + b"a\0").decode()
    pieces = [[piece, -float(i)] for i, piece in enumerate(["<unk>", "<s>", "▁", "a", "b", "▁ab"])]
    unigram = {
        "normalizer": steps(
            "normalizers", {"type": "Precompiled", "precompiled_charsmap": charsmap}, "Lowercase"
        ),
        "pre_tokenizer": steps("pretokenizers", "WhitespaceSplit", "Metaspace"),
        "post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 1], "sep": ["<s>", 1]},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": pieces},
    }
    yield text + packed({"tokenizer.json": unigram, "tokenizer_config.json": {"mask_token": "b"}})


def request_seeds():
    yield from Path(__file__).with_name("requests.txt").read_text().splitlines()
    # Those must succeed on a model that cannot rerank.
    yield '/rerank {"query":"a","documents":["b",{"text":"c"},""],"top_n":2,"instruction":"d"}'
    yield '/rerank {"query":"a","texts":["b"],"raw_scores":true,"truncate":true,"return_text":true}'


def jinja_seeds():
    for line in (REFERENCE / "text/jinja_snippets.txt").read_text().splitlines():
        yield line.removeprefix("!").translate(str.maketrans("⏎␍⇥", "\n\r\t"))
    yield from (path.read_text() for path in sorted(TEMPLATES.glob("*.jinja")))


def go_template_seeds():
    import go_templates

    yield from (source for source, _ in go_templates.snippets())
    yield from (go_templates.CHATML, go_templates.TURNS)


def schema_seeds():
    import grammar_schemas

    chance = random.Random(0)
    schemas = [
        *grammar_schemas.WRITTEN,
        *(grammar_schemas.random_schema(chance) for _ in range(60)),
    ]
    for index, schema in enumerate(schemas):
        yield f'{index % 4}{json.dumps(schema)}\f{{"a":[1,"b"],"":-2.5e1}}"}}]}}'
    for pattern in [r"(?:a|é){2,5}[^\d\s]+?\.", r"^(?=.*1)(?!b)\w*$", r"\p{L}\x41\u00e9[a-c-]{3,}"]:
        yield f"4{pattern}\faé1ab.."
    for items in [{}, {"type": "integer", "maximum": 2}, {"properties": {"a": {"enum": [1, 2]}}}]:
        yield "0" + json.dumps({"uniqueItems": True, "items": items}) + '\f[1,1,{"a": 1},{"a": 1}]'
    for grammar in [
        'root ::= (text | "(" root ")")* # a comment\ntext ::= [^()\\x00-\\u001f]+ | "é"{2,5}',
        'root ::= root "+" a_b | a_b\na_b ::= [0-9] a_b? | . |',
        "root ::= <[97-99,101]> !<|im_start|>* <|im_start|>",
    ]:
        yield f"5{grammar}\fa(1+2)é"


ARGUMENTS = r'{"n": 12, "s": "a\n\u00e9", "a": [true, {"b": null}]}'
# In the order of fuzz_reply.c's formats.
REPLIES = [
    f'<think>r</think>\n\nA<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>',
    (
        "<think>r<tool_call>\n<function=f>\n<parameter=u>\n12\n</parameter>\n<parameter=a>\nTrue\n"
        "</parameter>\n</function>\n</tool_call>"
    ),
    "<tool_call>f<arg_key>s</arg_key><arg_value>é</arg_value></tool_call><tool_call>f2</tool_call>",
    f'<|python_tag|>{{"name": "f", "parameters": {ARGUMENTS}}}',
    f"[THINK]r[/THINK]A[TOOL_CALLS]f[CALL_ID]a1[ARGS]{ARGUMENTS}[TOOL_CALLS]f2[ARGS]{{}}",
    '<|channel>thought\nr<channel|><|tool_call>call:f{s:<|"|>a"<|"|>,a:{b:[1]}}<tool_call|>',
    (
        "<|channel|>analysis<|message|>r<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.f json<|message|>{ARGUMENTS}"
    ),
    f'[TOOL_CALLS][{{"name": "f", "arguments": {ARGUMENTS}, "id": "a1"}}]',
    f'<|tool_call|>[{{"name": "f", "arguments": {ARGUMENTS}}}]',
    "<|tool_call_start|>[f(s='a\\'\"', u=None, a={'b': [True]}), f2('=' = 1)]<|tool_call_end|>",
    f'<TOOLCALL>[{{"name": "f", "arguments": {ARGUMENTS}}}]</TOOLCALL>',
]


# Each with the index of its format.
SLIPS = [
    (
        0,
        'A `<tool_call>` or <tool_call>,\n```\n<tool_call>{"name": "f2", "arguments": {}}</tool_call>',
    ),
    (1, "<function=f>\n<parameter=s>\na</parameter>\n<parameter=u>\n1\n</function>\n</tool_call>"),
    (2, "<tool_call>f<arg_key>a</arg_key><arg_value>[1]</tool_call><tool_call>f2</tool_call>"),
    (
        0,
        f'```json\n[{{"name": "f", "arguments": {ARGUMENTS}}}, {{"name": "f2", "parameters": "{{}}"}}]\n```',
    ),
    (1, f'<tools>{{"name": "f", "arguments": {ARGUMENTS}}}</tools>'),
]


def reply_seeds():
    for index, reply in [*enumerate(REPLIES), *SLIPS]:
        yield from (f"{index:c}{settings}{reply}" for settings in "@ABDHP")


MODELFILES = [
    'FROM a:b # c\r\nPARAMETER temperature .5\nparameter stop "x"\nSYSTEM """A "🦙"\nB""" # c\n',
    'from "./a b"\nMESSAGE user "Hi" there\nTEMPLATE "{{ "a" }}\n"\nPARAMETER use_mmap 1\nLICENSE x',
]


def adapter_seeds(scratch):
    import gguf
    import numpy as np
    from conftest import finish_gguf

    config = {"peft_type": "LORA", "lora_alpha": 4, "use_rslora": True, "use_dora": False}
    config |= {"alpha_pattern": {"^model.*(q|k)_proj": 2}, "init_lora_weights": "gaussian"}
    header, end = {}, 0
    for module in "model.layers.1.self_attn.q_proj", "model.layers.0.self_attn.o_proj":
        for side, shape in ("A", [2, WIDTH]), ("B", [WIDTH, 2]):
            entry = {"dtype": "F16", "shape": shape, "data_offsets": [end, end := end + 4 * WIDTH]}
            header[f"base_model.model.{module}.lora_{side}.weight"] = entry
    weights = json.dumps(header) + "\n<<"
    yield packed({"adapter_config.json": config, "adapter_model.safetensors": weights})

    writer = gguf.GGUFWriter(scratch / "adapter.gguf", "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 8)
    kind = gguf.GGMLQuantizationType.Q8_0
    a = gguf.quantize(np.zeros((3, WIDTH), np.float32), kind)
    writer.add_tensor("blk.0.attn_q.weight.lora_a", a, raw_dtype=kind)
    writer.add_tensor("blk.0.attn_q.weight.lora_b", np.zeros((WIDTH, 3), np.float32))
    finish_gguf(writer)
    yield gguf_header(scratch / "adapter.gguf")


def all_seeds(scratch, with_families):
    kinds = {
        "gguf": gguf_seeds(scratch),
        "apr": apr_seeds(),
        "safetensors": folder_seeds(),
        "header": header_seeds(scratch),
        "tokenizer": tokenizer_seeds(),
        "jinja": jinja_seeds(),
        "gotemplate": go_template_seeds(),
        "disk": [b"\0\0\0", b"\0\1\7x", b"\1\0\0" + bytes(96), b"\2\0\0" + bytes(8) + b"\xff" * 8],
        "modelfile": [*MODELFILES, MODELFILES[0].encode("utf-16")],
        "adapter": adapter_seeds(scratch),
        "schema": schema_seeds(),
        "reply": reply_seeds(),
        "request": request_seeds(),
    }
    yield from ((name, seed) for name, seeds in kinds.items() for seed in seeds)
    if with_families:
        yield from family_seeds(scratch)


def write_seeds(folder, with_families=False):
    with tempfile.TemporaryDirectory() as scratch:
        for index, (name, seed) in enumerate(all_seeds(Path(scratch), with_families)):
            (folder / name).mkdir(parents=True, exist_ok=True)
            data = seed.encode() if isinstance(seed, str) else seed
            (folder / name / f"seed-{index}").write_bytes(data)
    for name, patterns in SOURCES.items():
        (folder / f"{name}.dict").write_text(dictionary(patterns))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_seeds(parser.parse_args().folder, with_families=True)
