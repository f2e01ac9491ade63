"""GBNF grammars, held to llama.cpp's own grammar sampler in libllama, mask by mask."""

import random
import re

import numpy as np
import pytest
from byte_models import TURN_START, VOCABULARY, write_model
from grammars import Vocabulary
from library import LatheError
from llama_library import open_llama_cpp
from serving import serve, user

JSON = r"""
root ::= value
value ::= (object | array | string | "-"? [0-9]{1,9} | "true" | "null") space
object ::= "{" space (pair ("," space pair)*)? "}"
pair ::= string ":" space value
array ::= "[" space (value ("," space value)*)? "]"
string ::= "\"" character* "\""
character ::= [^"\\\x00-\x1F] | "\\" (["\\nt] | "u" [0-9a-f]{4})
space ::= ([ \n] space)?
"""
NESTED_TEXT = 'root ::= (text | "(" root ")")*\ntext ::= [^()]+'
UNTIL_STOP = 'root ::= [^#] root | "#" seen\nseen ::= [^#] root | "#"'
WRITTEN = [
    JSON,
    NESTED_TEXT,
    UNTIL_STOP,
    '# a comment\r\nroot ::= # another\n  "a" |\n  ( "b" # more\n | "#" ) { 2 , 3 }\r\n\n',
    r'root ::= "\x41\u00e9\U0001F999\t\r\n\\\"\[\]" [\]a-c-] [-x] [ぁ-ゟ]+ . [] ""',
    'root ::= "a"\nroot ::= "b"{3,} | "c"{0} "d"{2}{2} |',
    'root ::= "(" root ")" root |',
    'root ::= item ("," root)?\nitem ::= [4-8] | " " [47] | "[" root "]"',
    'root ::= ([a-c] | "\\\\" [0-9]){3,700} "."',
    "root ::= " + " | ".join(f'"w{n}"' for n in range(900)) + ' | [x-z]+ | "(" root ")"',
]
# llama.cpp lets through the start of a character that UTF-8 cannot finish, and takes a control
# token for its spelling.
COMPARED = np.array([text[0] < 0x80 and not text.startswith(b"<") for text in VOCABULARY])
COMPARED[ord("<")] = True


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "m", context=512)


@pytest.fixture(scope="module")
def vocabulary(path):
    return Vocabulary(path)


@pytest.fixture(scope="module")
def peer(llama_cpp, path):
    return open_llama_cpp(llama_cpp, path)


def walk_beside(peer, vocabulary, source, chance, steps):
    matcher, history = vocabulary.gbnf(source), []
    sampler = "grammar", peer.vocabulary, source.encode(), b"root"
    for _ in range(steps):
        left = peer.apply([sampler], np.zeros(len(VOCABULARY)), history)
        theirs = {token for token, logit in left.items() if logit == 0}
        ours = set(matcher.allowed())
        assert ours == set(matcher.allowed("grammar_matcher_mask_plain"))
        assert ours <= theirs, (source, history)
        assert not any(COMPARED[token] for token in theirs - ours), (source, history)
        assert matcher.may_end() == (vocabulary.stops[0] in theirs), (source, history)
        tokens = sorted(ours - set(vocabulary.stops))
        marks = [token for token in tokens if VOCABULARY[token] in b'()[]{},:"#\\']
        if not tokens:
            return
        history.append(int(chance.choice(marks if marks and chance.random() < 0.4 else tokens)))
        assert matcher.accept(history[-1])


def random_grammar(chance):
    """A call comes only after a character, since llama.cpp refuses left recursion."""

    def part(depth):
        atoms = ['"a"', '"b"', '", "', '"é"', "[a-c]", "[^a,]", ".", '" 4"', '"(" x', '"b" root']
        if depth == 0 or chance.random() < 0.2:
            return chance.choice([*atoms, '"[" y "]"', '"a" y'])
        left, right = part(depth - 1), part(depth - 1)
        count = chance.choice(["*", "+", "?", "{2}", "{0,2}", "{2,}"])
        loop = f'({left} "," | "b" {right}){count}'
        return chance.choice([f"{left} {right}", f"({left} | {right})", f"({left} |)", loop])

    ending = ['"."', '""', "[0-9]+"]
    rules = (f"{name} ::= {part(3)} | {chance.choice(ending)}" for name in ["root", "x", "y"])
    return "\n".join(rules)


@pytest.mark.parametrize("source", WRITTEN, ids=range(len(WRITTEN)))
def test_written_grammars_have_llama_cpp_s_masks(peer, vocabulary, source):
    for seed in range(3):
        walk_beside(peer, vocabulary, source, random.Random(seed), 20)


@pytest.mark.parametrize("count", [60, pytest.param(500, marks=pytest.mark.full)])
def test_random_grammars_have_llama_cpp_s_masks(peer, vocabulary, count):
    for seed in range(count):
        chance = random.Random(seed)
        walk_beside(peer, vocabulary, random_grammar(chance), chance, 10)


def test_left_recursion_and_underscores_are_taken_as_vllm_takes_them(vocabulary):
    matcher = vocabulary.gbnf('root ::= root "+" a_term | a_term\na_term ::= [0-9] | "(" root ")"')
    assert [matcher.matches(text) for text in ("1+(2+3)+4", "1+", "+1")] == [1, 0, 0]


def test_a_long_chain_of_calls_ends_without_a_deep_stack(vocabulary):
    matcher = vocabulary.gbnf('root ::= "(" root ")" | "a" root | "."')
    assert matcher.matches("a" * 200_000 + ".")


def test_tokens_are_named_by_spelling_or_number(vocabulary):
    for start in "<|im_start|>", f"<[{TURN_START}]>":
        matcher = vocabulary.gbnf(f"root ::= !{start}+ {start} <[48-50,57]>")
        assert TURN_START not in matcher.allowed()
        assert matcher.accept_markup("any <text>")
        assert matcher.accept(TURN_START)
        assert list(matcher.allowed()) == list(b"0129")


REFUSED = [
    ("", 'no rule named "root"'),
    ('root ::= "a"\n  | "b"', "line 2, column 3: expected the name of a rule"),
    ('root ::= "é" other', 'line 1, column 14: the rule "other" is not defined'),
    ('start: "a"', "expected ::="),
    ('root ::= "a', 'expected "'),
    ("root ::= [a-", "expected ]"),
    ('root ::= ("a"', "expected )"),
    ('root ::= "a")', "the end of the rule"),
    (r"root ::= [\d]", "the escapes are"),
    (r'root ::= "\u12"', "4 hexadecimal digits"),
    ('root ::= "a"{3,2}', "backwards"),
    ('root ::= "a" root', "matches no text"),
    ("root ::= <nothing>", "no token <nothing>"),
    ("root ::= <[99999]>", "no token 99999"),
    ("root ::= <[200]>", "a part of a character"),
    ("root ::= !<|im_start|>", "only before * or +"),
    ("root ::= !<[97]>*", "negating one is not supported"),
    ("root ::= " + "(" * 300, "nest more than 256"),
    ("#" * 2**20 + "\n", "the limit is 1048576"),
]


@pytest.mark.parametrize(("source", "reason"), REFUSED, ids=range(len(REFUSED)))
def test_a_fault_is_named(vocabulary, source, reason):
    with pytest.raises(LatheError, match=re.escape(reason)):
        vocabulary.gbnf(source)


@pytest.mark.parametrize(
    ("source", "start"), [(JSON, '{"a": ["'), (NESTED_TEXT, "a (b) ("), (UNTIL_STOP, "a#b")]
)
def test_masks_inside_long_text_stay_quick(shared_data, source, start):
    matcher = Vocabulary(shared_data / "vocab" / "ggml-vocab-gpt-2.gguf").gbnf(source)
    assert matcher.accept_markup(start)
    for _ in range(20):
        assert matcher.accept_markup("some more words " * 20)
        assert len(matcher.allowed()) > 45000
    assert not matcher.is_slow()


PAIRS = 'root ::= "(" [ab] ")" root | [xy]{3}'
PAIRS_PATTERN = r"(\([ab]\))*[xy]{3}"


def test_each_route_takes_a_grammar(path):
    with serve(path) as server:
        reply = server.json("/completion", {"prompt": "a", "grammar": PAIRS, "seed": 1})
        assert re.fullmatch(PAIRS_PATTERN, reply["content"])
        spellings = [{key: PAIRS} for key in ("grammar", "guided_grammar", "ebnf")]
        for field in [*spellings, {"structured_outputs": {"grammar": PAIRS}}]:
            chat = server.json("/v1/chat/completions", {"messages": user("a"), "seed": 2} | field)
            assert re.fullmatch(PAIRS_PATTERN, chat["choices"][0]["message"]["content"])
        body = {"prompt": "a", "grammar": PAIRS, "seed": 3, "stop": ["x", "y"]}
        assert re.fullmatch(
            PAIRS_PATTERN, server.json("/v1/completions", body)["choices"][0]["text"]
        )
        for field, reason in [({}, "line 1"), ({"guided_regex": "a"}, "cannot be used with")]:
            body = {"prompt": "a", "guided_grammar": "root ::= x"} | field
            error = server.json("/v1/completions", body, status=400)["error"]
            assert error["param"] == "guided_grammar" and reason in error["message"]


def test_the_command_takes_a_grammar_in_a_file(lathe, path, tmp_path):
    file = tmp_path / "pairs.gbnf"
    file.write_text(PAIRS, "utf-8-sig")
    flags = "run", path, "a", "--seed", 1, "--grammar"
    assert re.fullmatch(PAIRS_PATTERN, lathe(*flags, file).stdout.strip())
    assert "may not match --grammar" in lathe(*flags, file, "-n", 1, status=1).stderr
    assert "not both" in lathe(*flags, file, "--regex", "a", status=2).stderr
    assert "--grammar" in lathe(*flags, tmp_path / "absent", status=1).stderr
