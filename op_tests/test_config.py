"""Module configs: what loads, and what the error says when one does not."""

import json
import re

import pytest
import support
from user_modules import write

import aiter_lite as al
from aiter_lite import ConfigError
from aiter_lite.jit import paths
from aiter_lite.jit.config import Config

FILES = {"m.h": "long f(void);", "m.cpp": "long f() { return 7; }"}
UNIT = {"source": "m.cpp", "kind": "launcher"}


def refused(config, message, name="m"):
    with pytest.raises(ConfigError, match=f"^{re.escape(str(config))}: .*?{re.escape(message)}"):
        al.load_module(name, config)


@pytest.mark.parametrize(
    "path", [paths.BUILTIN_CONFIG, paths.HELPER_CONFIG, *sorted(support.REPO.glob("docs/examples/*/modules.json"))]
)
def test_shipped_configs_are_valid(path):
    """The loader takes the packaged ones on trust."""
    Config(path).validate()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"stridded": True}, "modules.m: unknown key 'stridded'; did you mean 'strided'?"),
        ({"STRIDED": True}, "did you mean 'strided'?"),
        ({"strided": "true"}, 'modules.m.strided: expected true or false, got "true"'),
        ({"units": []}, "modules.m.units: must not be empty"),
        ({"units": "m.cpp"}, 'modules.m.units: expected a list, got "m.cpp"'),
        ({"units": [{"sorce": "m.cpp", "kind": "kernel"}]}, "units[0]: unknown key 'sorce'; did you mean 'source'?"),
        ({"units": [{"source": "m.cpp"}]}, "units[0]: 'kind' is a required property"),
        ({"units": [UNIT | {"kind": "kernal"}]}, "units[0].kind: unknown value 'kernal'; did you mean 'kernel'?"),
        ({"units": [UNIT | {"source": "m.ccp"}]}, "m.ccp; did you mean 'm.cpp'?"),
        ({"units": [UNIT | {"when": {"dtpe": ["a"]}}], "variants": {"dtype": {"a": {}}}}, "did you mean 'dtype'?"),
        ({"uses": {"mm": ["default"]}}, "modules.m.uses: no module 'mm'; did you mean 'm'?"),
        ({"uses": {"m": ["fast"]}}, "modules.m.uses.m: no variant 'fast'"),
        ({"header": None}, "modules.m.header: expected a string, got null"),
        ({"header": "sub\\m.h"}, "modules.m.header: expected a path with no double quote, backslash"),
        ({"include_dirs": ["nowhere"]}, "modules.m.include_dirs[0]: no such folder"),
        ({"targets": ["mi300"]}, "modules.m.targets[0]: expected a target pattern such as gfx*"),
        ({"flags": {"cpu": ["-O2 -g"]}}, "modules.m.flags.cpu[0]: expected one compiler argument"),
        ({"flags": {"cpu": ["-Iinclude"]}}, "use include_dirs"),
        ({"defines": {"A": "1\n2"}}, "modules.m.defines.A: '1\\n2' holds a control character"),
        ({"variants": {"dtype": ["float16"]}}, "modules.m.variants.dtype: expected an object"),
        ({"variants": {f"a{i}": {"x": {}, "y": {}} for i in range(60)}}, f"{2**60} variants; the limit is 4096"),
        ({"description": json.loads("[" * 20 + "]" * 20)}, "nested deeper than the limit of 16"),
    ],
)
def test_wrong_entry(tmp_path, entry, message):
    refused(write(tmp_path, FILES, **entry), message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "line 1, column 1: not JSON: Expecting value at the end of the file"),
        (b'{\n // why\n "version": 1}', "line 2, column 2: not JSON: comments are not allowed"),
        (b'{"version": 1,\n}', "comma"),
        (b"{'version': 1}", "at \"'version': 1}\""),
        (b'{"version": 1, "version": 1}', "the key 'version' stands twice"),
        (b'{"version": 2, "modules": {}, "more": 1}', "version: this release reads format version 1, not 2"),
        (b'{"version": 1, "module": {}}', "did you mean 'modules'?"),
        (b"[]", "expected an object, got []"),
        (b'{"a": "\xe9"}', "not JSON in UTF-8"),
        pytest.param(b"[" * 500_000, "nested deeper than the limit of 16", id="deep"),
        pytest.param(b" " * (2 << 20), "larger than the limit of 1048576 bytes", id="large"),
    ],
)
def test_wrong_text(tmp_path, text, message):
    (config := tmp_path / "modules.json").write_bytes(text)
    refused(config, message)


def test_wrong_file_or_module(tmp_path):
    refused(tmp_path / "absent.json", "No such file")
    refused(write(tmp_path, FILES), "no module 'mm'; did you mean 'm'?", name="mm")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_as_editors_save_it(tmp_path, encoding):
    files = {"größe 核.h": FILES["m.h"], "größe 核.cpp": "\ufefflong f() {\r\n  return N;\r\n}\r\n"}
    module = {
        "description": "Größe — 大小",
        "header": "größe 核.h",
        "units": [UNIT | {"source": "größe 核.cpp"}],
        "variants": {"größe": {"groß": {"N": 7}}},
    }
    text = json.dumps({"version": 1, "modules": {"größe": module}}, indent="\t", ensure_ascii=False)
    (config := write(tmp_path / "目录", files)).write_text(text, encoding, newline="\r\n")
    assert al.load_module("größe", config, variant="groß").f() == 7


def test_every_key_of_format_1(tmp_path):
    """Users store configs: later releases must load this one unchanged, to the same effect."""
    config = write(
        tmp_path,
        {
            "m.h": "long f(const void* x);",
            "m.cpp": "#include NAMED\n#include <in.h>\nlong g();\nlong f(const void*) { return A + B + C + D + g(); }",
            "g.cu": "long g() { return E + F; }",
            "named.h": "#define A 1",
            "inc/in.h": "#define B 10",
            "broken.cu": "#error",
        },
        description="All keys",
        targets=["cpu", "gfx9*", "sm_90"],
        strided=True,
        include_dirs=["inc"],
        depends=["named.h"],
        defines={"NAMED": '"named.h"'},
        variants={"dtype": {"float32": {"C": 100}, "float16": {"C": 200}}},
        pointers={"x": ["dtype", "int8"]},
        flags={"cpu": ["-DE=10000"], "sm*": ["--use_fast_math"]},
        units=[
            UNIT | {"defines": {"D": 1000}},
            {"source": "g.cu", "kind": "kernel", "defines": {"F": "100000"}},
            {"source": "broken.cu", "kind": "kernel", "when": {"dtype": ["float16"]}},
            {"source": "broken.cu", "kind": "vendor", "targets": ["gfx*"]},
        ],
    )
    assert al.load_module("m", config, variant={"dtype": "float32"}).f(None) == 111111
