"""What a wrong document is told, and that no text at all gives a traceback."""

import random
import re
from pathlib import Path

import pytest

from hpcwdl.errors import BadInput
from hpcwdl.wdl.loading import Loader
from hpcwdl.wdl.sources import Source

ROOT = Path(__file__).parents[2]


def test_all_errors_come_at_once_each_with_its_line_and_the_nearest_name(wdl):
    wdl.write("broken.wdl", "version 1.1\ntask b {\n  command {}\n  output { Int n = = 1 }\n}")
    wdl.write("tasks.wdl", "version 1.1\ntask align { input { Fiel reads } command {} output { Int n = 1 } }")
    text = """\
        import "broken.wdl"
        import "tasks.wdl"
        workflow w {
          input { String sample }
          call broken.b
          call tasks.align { input: raeds = sampel }
          call align as again
          Int n = lenght([b.anything, align.m])
        }"""
    assert wdl.refusal(text).split("\n") == [
        "broken.wdl:4:20: syntax error at '= 1 }'; expected a value",
        "    output { Int n = = 1 }",
        "                     ^",
        "tasks.wdl:2:22: there is no type Fiel; did you mean 'File'?",
        "    task align { input { Fiel reads } command {} output { Int n = 1 } }",
        "                         ^",
        "main.wdl:7:29: align has no input raeds; did you mean 'reads'?",
        "    call tasks.align { input: raeds = sampel }",
        "                              ^",
        "main.wdl:7:37: sampel is not declared; did you mean 'sample'?",
        "    call tasks.align { input: raeds = sampel }",
        "                                      ^",
        "main.wdl:8:8: there is no task or workflow align; did you mean 'tasks.align'?",
        "    call align as again",
        "         ^",
        "main.wdl:9:11: there is no function lenght; did you mean 'length'?",
        "    Int n = lenght([b.anything, align.m])",
        "            ^",
        "main.wdl:9:31: the call align has no output m",
        "    Int n = lenght([b.anything, align.m])",
        "                                ^",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("workflow w { Int a = b  Int b = c  Int c = a }", "depends on itself, through"),
        ("workflow w { scatter (x in ys) { Int ys = 1 } }", "ys depends on itself"),
        ("task t { Int a = a command {} }", "a depends on itself"),
        ("workflow w { if (true) { Int a = 1 } if (false) { Int a = 2 } }", "a is declared twice"),
        ("task t { command {} } workflow w { call t call t }", "with `call t as`"),
        (
            "task t { Int n = 1 command {} } workflow w { call t { input: n = 2 } }",
            "outside its input section",
        ),
        ("struct A { B b } struct B { A a }", "holds itself"),
        ("struct S { Int a  Int b } workflow w { S s = S { a: 1 } }", "S needs a value for b"),
        ("struct S { Int depth } workflow w { S s = S { dept: 1 } }", "did you mean 'depth'?"),
        ("task t { input { Array[Int] a } command { ~{a} } }", 'put sep=" " in front'),
        ("task t { command {} runtime {} runtime {} }", "this is a second runtime section"),
        ('workflow w { String? a  String b = "-a " + a }', "use select_first on what may be None"),
        ("task t { }", "task t has no command section"),
        ("task t { command {} hints {} }", "hints needs WDL 1.2, but this document is 1.1"),
        ("workflow w { Int n }", "n needs a value, or a place in the input section"),
        ("workflow w { Array n = [] }", "like Array[String]"),
        ("workflow w { String s = “a” }", "write straight quotes"),
        ("workflow v {} workflow w {}", "only one workflow"),
        (
            "struct S0 { Int a }" + "".join(f"struct S{n + 1} {{ S{n} a  S{n} b }}" for n in range(60)),
            "at most 20,000 members",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_the_cause_is_named(wdl, text, message):
    assert message in wdl.refusal(text)


def test_two_structs_of_one_name_are_told_apart(wdl):
    wdl.write("a.wdl", "version 1.0\nstruct S { Int a }\ntask t { input { S s } command {} }")
    text = 'import "a.wdl" struct S { Int b } workflow w { input { S s } call a.t { input: s = s } }'
    assert "expected S, not S; an import has another type of that name" in wdl.refusal(text, "1.0")


def mutated(text, rng):
    words = re.findall(r"\w+|\s+|<<<|>>>|[~$]\{|.", text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        place, other = rng.randrange(len(words)), rng.randrange(len(words))
        alike = [word for word in words if word[:1].isalpha() == words[place][:1].isalpha() and word.strip()]
        odd = rng.choice(["None", "[]", "{}", "?", "1.5", "\0", "\\", '"', "object {}", "task", "else", "-"])
        words[place : place + 1] = rng.choice([[], [rng.choice(alike)], [odd], words[other : other + 5]]) or [
            " "
        ]
    return re.sub(r"version 1\.\d", f"version 1.{rng.randrange(4)}", "".join(words))


@pytest.mark.parametrize("document", ["examples/variants/variants.wdl", "examples/align/align.wdl"])
def test_any_damage_gives_a_program_or_an_error_with_its_place(document):
    text, rng, refusals = (ROOT / document).read_text(), random.Random(document), []
    for _ in range(150):
        try:
            Loader().reload([Source("d.wdl", "")], [mutated(text, rng)])
        except BadInput as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < 150
    assert all(re.match(r"d\.wdl:\d+:\d+: \S", refusal) for refusal in refusals)
