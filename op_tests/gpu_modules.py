"""Small user modules, and the choice of compilers, for the tests that read GPU code or watch it being launched."""

import json
import os
import shlex
import shutil

import support
import user_modules

from aiter_lite.jit import compilers, probe, targets
from aiter_lite.jit.recipe import Tool

KINDS = {".cu": "kernel", ".cpp": "launcher", ".hip": "vendor"}


def write(folder, files, declaration="al_status run(void)"):
    """The config of the module `m`. A file's suffix gives its kind of unit."""
    units = [{"source": name, "kind": KINDS[suffix]} for name in files if (suffix := (folder / name).suffix) in KINDS]
    return user_modules.write(folder, files | {"m.h": f"#include <aiter_lite/abi.h>\n{declaration};\n"}, units=units)


def need_program(name, package):
    return shutil.which(name) or support.missing(f"needs {name}: apt-get install {package}")


def own_cache(name):
    """For builds by another compiler, which would displace the entries that other tests share."""
    return os.path.join(os.environ["AITER_LITE_CACHE"], name)


def strict(*names):
    """Variables under which the usual compilers of these targets take a warning for an error."""
    variables = {"AITER_LITE_CACHE": own_cache("strict")}
    for name in ("cpu", *names):
        support.need_compiler(name)
        tool = Tool(targets.parse(name))
        flag = "-Werror=all-warnings" if tool.target.kind == "sm" else "-Werror"
        variables[compilers.override_variable(tool)] = shlex.join([*probe.choose(tool).command, flag])
    return variables


def audited(*arguments, status=0, **variables):
    """The rows of `aiter-lite audit --json`."""
    done = support.cli("audit", "--json", *arguments, check=False, timeout=900, **variables)
    if "Error: auditing" in done.stderr:
        support.missing(done.stderr)
    assert done.returncode == status and done.stdout, done.stderr
    return json.loads(done.stdout)
