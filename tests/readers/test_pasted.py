"""Text as people paste it gives the same module as the clean text."""

import gzip
import json

import pytest

import hlotext

CLEAN = """\
HloModule jit_f, entry_computation_layout={(f32[3]{0})->f32[]}

%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %c = f32[] add(%a, %b), metadata={op_name="it's # 1"}
}

ENTRY %main (x: f32[3]) -> f32[] {
  %x = f32[3]{0} parameter(0)
  %zero = f32[] constant(0)
  ROOT %y = f32[] reduce(%x, %zero), dimensions={0}, to_apply=%sum
}
"""


def prefixed(prefix, text):
    return "".join(f"{prefix(n)}{line}\n" for n, line in enumerate(text.splitlines()))


SURROUNDINGS = {
    "absl log": lambda text: prefixed(
        lambda n: f"I0304 10:11:{n + 5}.01 {n**3:5} a.cc:76] ", f"Dump\n{text}Done"
    ),
    "log of one message": lambda text: f"INFO:root:it's here: {text}INFO:root:done (2 of 3)\n",
    "log of a job": lambda text: prefixed(lambda n: "[rank0]: ", f"Traceback\nError in {text}"),
    "comment": lambda text: "import jax\n" + prefixed(lambda n: "    # ", text) + "f(x)\n",
    "C++ comment": lambda text: prefixed(lambda n: "// ", text),
    "quoted mail": lambda text: "You wrote:\n" + prefixed(lambda n: "> ", text) + "Thanks!\n",
    "line numbers": lambda text: prefixed(lambda n: f"{n + 1:>6}\t", text),
    "doctest": lambda text: (
        ">>> print(hlo)\n" + text.replace("\n\n", "\n<BLANKLINE>\n") + ">>> 1\n"
    ),
    "Python string": lambda text: f'hlo = """\n{text}"""\nrun(hlo)\n',
    "raw string": lambda text: f'const char* hlo = R"(\n{text})";\n',
    "Markdown": lambda text: f"It's slow:\n\n```llvm\n{text}```\nAny idea {{why}}?\n",
    "PyTorch/XLA": lambda text: (
        f"Hashes: (01ab)\n\n## BEGIN_GRAPH\n{text}\nGraph Hash: fe\n## END_GRAPH\n"
    ),
    "terminal": lambda text: "$ cat m\r\n\x1b[1m" + text.replace("\n", "\x1b[0m\r\n") + "$ ",
    "web page": lambda text: text.replace("  %", "\xa0\xa0%"),
}


@pytest.mark.parametrize("surround", SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_surroundings(surround):
    assert str(hlotext.parse(surround(CLEAN))) == str(hlotext.parse(CLEAN))
    broken = surround(CLEAN.replace("reduce(%x", "reduce(%typo"))
    line = broken[: broken.index("%typo")].count("\n") + 1
    with pytest.raises(
        hlotext.HloError, match=rf"m\.log:{line}:\d+: error: no instruction named typo"
    ):
        hlotext.parse(broken, name="m.log")


@pytest.mark.parametrize(
    "save",
    [
        repr,
        lambda text: json.dumps({"hlo": text}),
        lambda text: gzip.compress(text.encode()),
        *(
            lambda text, name=name: text.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-32-be")
        ),
    ],
)
def test_encodings(save):
    assert str(hlotext.parse(save(CLEAN))) == str(hlotext.parse(CLEAN))


def test_several_modules(tmp_path):
    (path := tmp_path / "log").write_text(f"{CLEAN}and then\n{CLEAN.replace('jit_f', 'jit_g')}")
    assert [hlotext.load(path, module=word).name for word in ("jit_g", "1", "_g")] == [
        "jit_g",
        "jit_f",
        "jit_g",
    ]
    for word, message in ((None, "holds 2 modules; pick"), ("h", "no modules that fit 'h'")):
        with pytest.raises(hlotext.HloError, match=message):
            hlotext.load(path, module=word)


def test_instructions_without_braces():
    module = hlotext.parse(
        "See:\n  %s = f32[] add(f32[] %a, f32[] %b)\n  %r = f32[] divide(%s, %a)"
    )
    assert hlotext.compile(module, "interpreter")(2, 6) == 4


def test_no_part_of_a_dump_passes_for_the_whole():
    for end in range(len(CLEAN) - 1):
        with pytest.raises(hlotext.HloError):
            hlotext.parse(CLEAN[:end])
    for text in (CLEAN, CLEAN.replace(", entry_computation_layout={(f32[3]{0})->f32[]}", "")):
        with pytest.raises(hlotext.HloError, match="cut off before its ENTRY"):
            hlotext.parse(text[: text.index("ENTRY")])
