"""What makes a cache hit or miss, and what each may do."""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import support
from tiny import COMPILER, MODULE, PRELUDE, Tiny, result_of, tree, without_root_powers, write_program

import aiter_lite
from aiter_lite.jit import cache, paths, targets

UNITS = ["cpu", "kernel", "launcher"]


def test_an_edit_that_keeps_size_and_time_rebuilds(warm):
    before = (header := warm.sources / "nested/step.h").stat()
    warm.set_step(7)
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert header.stat().st_size == before.st_size
    assert warm.call() == 7


def test_a_header_is_never_taken_for_its_namesake_behind_a_link(cold):
    (linked := cold.folder / "elsewhere/include").mkdir(parents=True)
    (linked / "extra.h").write_text('#include "../params.h"\n')
    (linked.parent / "params.h").write_text("#define STEP 5\n")
    (cold.sources / "linked").symlink_to(linked)
    (kernel := cold.sources / "kernel.cu").write_text(f"#include <extra.h>\n{kernel.read_text()}")
    cold.configure(include_dirs=["linked"])
    assert "two files with one name" in cold.error()
    cold.configure(include_dirs=["../elsewhere/include"])
    assert cold.call() == 5


def test_a_new_flag_rebuilds(warm):
    warm.configure(flags={"cpu": ["-DSTEP=5"]})
    assert warm.call() == 5


def test_moving_touching_and_editing_another_family_build_nothing(warm):
    for path in warm.sources.rglob("*"):
        os.utime(path, (1, 1))
    (warm.sources / "other.cpp").write_text("// new\n")
    warm.configure({"other": MODULE | {"units": [{"source": "other.cpp", "kind": "launcher"}]}})
    assert (warm.call(), warm.compiled()) == (1, [])


def test_another_compiler_rebuilds_but_never_misses_in_a_prebuilt_cache(warm):
    write_program(warm.folder / "cxx", COMPILER % f"{shutil.which('c++')} -DSTEP=3")
    assert warm.call(AITER_LITE_NO_JIT=1) == 1
    assert warm.call(AITER_LITE_PREBUILT=warm.cache, AITER_LITE_CACHE=warm.folder / "empty") == 1
    assert warm.compiled() == []
    before = (path := warm.entries()[0]).read_bytes()
    with open(path, "rb") as in_use:  # a new file takes its name, so a process that has it mapped is unharmed
        assert warm.call() == 3
        assert in_use.read() == before != path.read_bytes()


def test_a_source_edited_while_it_builds_is_not_stored_under_the_old_key(warm):
    warm.set_step(2)
    builder = warm.start_held()
    warm.set_step(3)
    warm.release()
    assert result_of(builder) == 2
    assert warm.call() == 3
    warm.set_step(2)
    assert warm.call(AITER_LITE_NO_JIT=1) == 2


def test_a_source_edited_between_its_reading_and_its_build_is_built_as_it_was_read(warm):
    warm.set_step(2)
    code = """
module = aiter_lite.load_module("tiny", os.environ["TINY_CONFIG"])
open(os.path.dirname(os.environ["TINY_CONFIG"]) + "/nested/step.h", "w").write("#define STEP 3")
del os.environ["AITER_LITE_NO_JIT"]
module.add(value := np.zeros(1, np.int32))
print(value[0], add())"""
    assert warm.python(code, AITER_LITE_NO_JIT=1).stdout == "2 3\n"


def test_a_prebuilt_entry_that_does_not_load_is_built_again_only_once(warm):
    entry = cache.read(str(path := warm.entries()[0]))
    cache.write(warm.cache, str(path.relative_to(warm.cache / cache.FOLDER)), b"for another system", entry.metadata)
    caches = {"AITER_LITE_PREBUILT": warm.cache, "AITER_LITE_CACHE": warm.folder / "writable"}
    assert "does not load" in warm.error(AITER_LITE_NO_JIT=1, **caches)
    assert (warm.call(**caches), warm.compiled()) == (1, UNITS)
    assert (warm.call(**caches), warm.compiled()) == (1, [])


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "altered": lambda data: data[:50] + bytes([data[50] ^ 1]) + data[51:],
    "missing": None,
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_entry_is_noticed_and_rebuilt(warm, how):
    for path in [*warm.entries(), *warm.cache.rglob("*.abi"), *warm.cache.rglob("*.memo")]:
        path.write_bytes(DAMAGE[how](path.read_bytes())) if DAMAGE[how] else path.unlink()
    assert (warm.call(), warm.compiled()) == (1, UNITS)
    assert cache.read(str(warm.entries()[0]))


def test_another_entry_under_this_name_is_not_loaded(warm):
    shutil.copy(warm.entries("call_helper")[0], warm.entries()[0])
    assert "is damaged" in warm.error(AITER_LITE_NO_JIT=1)


def copy_of_the_package(other):
    shutil.copytree(Path(aiter_lite.__file__).parent, other / "aiter_lite")
    shutil.copytree(Path(paths.ROOT, "configs"), other / "aiter_lite/configs", dirs_exist_ok=True)
    shutil.copytree(Path(paths.ROOT, "csrc"), other / "aiter_lite/csrc", dirs_exist_ok=True)
    return other


def test_a_release_with_another_builder_or_parser_does_not_get_this_ones_output(warm):
    other = copy_of_the_package(warm.folder / "other")
    builder = other / "aiter_lite/jit/ninja_file.py"
    builder.write_text(
        builder.read_text().replace("in unit.defines.items()", "in [*unit.defines.items(), ('STEP', 8)]")
    )
    assert "another version of aiter_lite" in warm.error(AITER_LITE_NO_JIT=1, PYTHONPATH=other, cwd=other)
    assert warm.call(PYTHONPATH=other, cwd=other) == 8
    with open(other / "aiter_lite/jit/header.py", "a") as parser:
        parser.write("def parse(spec): raise spec.config.error('', 'the new parser ran')\n")
    assert "the new parser ran" in warm.error(PYTHONPATH=other, cwd=other)


def test_two_versions_of_the_package_share_a_cache(warm):
    other = copy_of_the_package(warm.folder / "other")
    with open(other / "aiter_lite/csrc/include/al/kernel.h", "a") as header:
        header.write("#define STEP 9\n")
    assert warm.call(PYTHONPATH=other, cwd=other) == 9
    assert warm.call(AITER_LITE_NO_JIT=1) == 1
    assert warm.call(AITER_LITE_NO_JIT=1, PYTHONPATH=other, cwd=other) == 9


@pytest.mark.skipif(len(targets.this_cpu().compatible()) < 2, reason="this CPU has one ISA level")
def test_an_entry_serves_a_wider_cpu_but_not_a_narrower_one(warm):
    narrow = targets.this_cpu().compatible()[-1]
    as_narrow = """
import builtins, io
real = builtins.open
builtins.open = lambda path, *rest, **named: (
    io.StringIO("flags : fpu sse2") if path == "/proc/cpuinfo" else real(path, *rest, **named))
print(add())"""
    refusal = warm.python(as_narrow, AITER_LITE_NO_JIT=1, check=False).stderr
    assert f"tiny for {narrow} is not cached" in refusal and f"cached only for {targets.this_cpu()}" in refusal
    warm.entries()[0].unlink()
    warm.prewarm(target=narrow)
    assert warm.call(AITER_LITE_NO_JIT=1) == 1


@pytest.mark.parametrize("compiler", ["the same", "broken"])
def test_a_hit_imports_no_build_tool_lists_no_folder_and_writes_nothing(warm, compiler):
    if compiler == "broken":
        write_program(warm.folder / "cxx", COMPILER % "false")
    warm.call()  # notes what the compiler, which is at a new path, has to say
    before = tree(warm.cache)
    watch = """
import sys
seen = []
def watch(event, arguments):
    if event.startswith(("subprocess", "os.fork", "os.exec", "os.posix_spawn", "os.system", "fcntl")):
        seen.append(event)
    if event in ("os.listdir", "os.scandir") and "aiter_lite-v" in str(arguments):
        seen.append(event)
sys.addaudithook(watch)
"""
    code = watch + PRELUDE + "assert add() == 1 and not seen, seen; print(*sys.modules)"
    heavy = {"ninja", "jsonschema", "pycparser", "click", "rich", "subprocess", "torch", "ml_dtypes"}
    heavy |= {f"aiter_lite.jit.{name}" for name in ("builder", "probe", "validate", "header", "prewarming")}
    for no_jit in (0, 1):
        assert not heavy & set(support.python(code, **warm.variables, AITER_LITE_NO_JIT=no_jit).stdout.split())
    assert tree(warm.cache) == before


def test_import_starts_no_process_touches_no_device_and_writes_nothing(tmp_path):
    code = """
import sys
events = []
sys.addaudithook(lambda event, arguments: events.append((event, arguments)))
import aiter_lite
starts = ("subprocess", "os.fork", "os.exec", "os.posix_spawn", "os.system")
assert not [event for event, _ in events if event.startswith(starts)]
assert not [a for event, a in events if event == "open" and str(a[0]).startswith("/dev/")]
assert not [line for line in open("/proc/self/maps") if "libamdhip" in line or "libcuda" in line]
assert "torch" not in sys.modules
"""
    support.python(code, HOME=tmp_path, XDG_CACHE_HOME=None, AITER_LITE_CACHE=None, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_read_only_cache_serves_and_a_miss_says_where_it_would_write(warm):
    support.run("chmod", "-R", "a-w", warm.cache)
    command = [*without_root_powers(), sys.executable, "-c", PRELUDE + "print(add())"]
    try:
        assert support.run(*command, **warm.variables).stdout == "1\n"
        warm.set_step(2)
        stderr = support.run(*command, check=False, **warm.variables).stderr
    finally:
        support.run("chmod", "-R", "u+w", warm.cache)
    assert "BuildError: cannot build tiny" in stderr and f"in the cache {warm.cache}" in stderr
    assert "Permission denied" in stderr and "AITER_LITE_CACHE" in stderr


def test_without_a_usable_home_a_prebuilt_cache_serves_and_a_miss_says_where(warm):
    homeless = {"AITER_LITE_CACHE": None, "XDG_CACHE_HOME": None, "HOME": warm.config}  # a file
    assert warm.call(AITER_LITE_PREBUILT=warm.cache, **homeless) == 1
    assert f"in the cache {warm.config}/.cache/aiter_lite" in warm.error(**homeless)


def test_the_default_cache_is_private(warm):
    default = {"AITER_LITE_CACHE": None, "XDG_CACHE_HOME": warm.folder / "xdg"}
    assert warm.python("os.umask(0); print(add())", **default).stdout == "1\n"
    root = warm.folder / "xdg/aiter_lite"
    assert root.stat().st_mode & 0o777 == 0o700
    root.chmod(0o777)
    assert f"another user can write the cache {root}" in warm.error(**default)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_cache_that_root_built_serves_uid_1000():
    # The interpreter and the package may lie where only root can read, so they are read first.
    become = """
import encodings.utf_8_sig
from aiter_lite.jit import header, loader, misses, selection
selection.select(["tiny"], selection.parse_targets("cpu"), os.environ["TINY_CONFIG"])
spec = aiter_lite.jit.config.module_spec("tiny", os.environ["TINY_CONFIG"])
aiter_lite.jit.interface.interface(spec)
os.setgroups([]); os.setgid(1000); os.setuid(1000)
(library, _) = loader.load([loader.Request(spec, {}, *selection.parse_targets("cpu")), aiter_lite.ops.helper.request()])
library.dll.add((value := np.zeros(1, np.int32)).ctypes.data_as(loader.ctypes.c_void_p), None); print(value[0])"""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        module = Tiny(Path(folder))
        module.python("os.umask(0o022); aiter_lite.prewarm(targets='cpu', config=os.environ['TINY_CONFIG'])")
        assert module.python(become, PATH="", CXX=None).stdout == "1\n"
        module.cache.chmod(0o700)
        assert "is not readable: Permission denied" in module.python(become, AITER_LITE_NO_JIT=1, check=False).stderr


@pytest.mark.slow
def test_a_cache_serves_another_venv_with_no_build_tool():
    support.need_compiler(target := "gfx942" if support.FULL else "cpu")
    printed = support.run(sys.executable, support.REPO / "scripts/check_relocation.py", "--target", target).stdout
    assert printed.count("nothing written") == 2


def test_a_miss_says_why_and_its_command_fixes_it(tmp_path):
    (folder := tmp_path / "it's here").mkdir()
    module = Tiny(folder)

    def miss_and_fix(reason):
        message = module.error(AITER_LITE_NO_JIT=1)
        assert message.startswith("CacheMissError") and reason in message and module.compiled() == []
        program, *arguments = shlex.split(message.partition("Build it with: ")[2])
        assert program == "aiter-lite"
        module.cli(*arguments, AITER_LITE_NO_JIT=1)
        module.compiled()
        return module.call(AITER_LITE_NO_JIT=1)

    assert miss_and_fix(f"nothing of this module is in {module.cache}") == 1
    module.set_step(2)
    assert miss_and_fix("built from other sources or headers") == 2
    module.entries("call_helper")[0].write_bytes(b"")
    assert miss_and_fix("is damaged") == 2


def test_a_miss_names_the_modules_that_missed(warm):
    warm.configure({"second": MODULE, "third": MODULE})
    code = """
modules = [aiter_lite.load_module(name, os.environ["TINY_CONFIG"]) for name in ("tiny", "second", "third")]
aiter_lite.preload(*modules, device="cpu")"""
    assert "aiter-lite prewarm second third --target" in warm.python(code, AITER_LITE_NO_JIT=1, check=False).stderr
