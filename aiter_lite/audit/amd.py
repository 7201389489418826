"""AMDGPU code objects: resources from the metadata that the runtime reads, and instructions from llvm-objdump."""

import io
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgpack
from elftools.elf.elffile import ELFFile

from ..jit.targets import Target
from . import tools
from .kernel import Core, Kernel, count
from .loop import MATRIX, matrix_loop
from .tools import AuditError

INSTRUCTIONS = {
    "load128": r"(global|flat|buffer)_load_\w*(dwordx4|b128)",
    "store128": r"(global|flat|buffer)_store_\w*(dwordx4|b128)",
    "dpp": r"v_\w+_dpp\b",
    "ds_bpermute": r"ds_b?permute",
    "dot": r"v_(dual_)?dot",
    "matrix": MATRIX,
    "divide": r"v_div_fixup",  # ends each IEEE division
    "cvt_fused": r"v_(fma|mad)_mix(lo|hi)",
    "cvt_bf16": r"v_cvt_(pk_|sr_|sr_pk_)?(bf16_f32|f32_bf16)",
    "cvt_fp8": r"v_cvt\w*_(fp8|bf8)",
    "cvt_fp4": r"v_cvt\w*_fp4",
}

_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
_LARGE_REGISTER_FILE = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")
_OBJDUMPS = ("llvm-objdump", *(f"llvm-objdump-{version}" for version in range(26, 14, -1)))


def metadata(code: bytes) -> dict[str, Any]:
    """The NT_AMDGPU_METADATA note."""
    for section in ELFFile(io.BytesIO(code)).iter_sections("SHT_NOTE"):
        for note in section.iter_notes():
            if note["n_name"] == "AMDGPU":
                return dict(msgpack.unpackb(note["n_descdata"]))
    raise AuditError("the code object has no AMDGPU metadata; version 3 or later is needed")


def fat_binary_objects(library: bytes, near: Sequence[str]) -> list[bytes]:
    """Each vendor unit that has device code adds one offload bundle to a section of the .so."""
    section = ELFFile(io.BytesIO(library)).get_section_by_name(".hip_fatbin")
    rest = section.data() if section else b""
    objects = []
    while rest := rest.lstrip(b"\0"):
        if not rest.startswith(_BUNDLE):
            raise AuditError("cannot read a compressed fat binary; build without --offload-compress")
        at, end = len(_BUNDLE) + 8, 0
        for _ in range(*struct.unpack_from("<Q", rest, len(_BUNDLE))):
            offset, size, name_length = struct.unpack_from("<3Q", rest, at)
            at, end = at + 24 + name_length, max(end, offset + size)
            if size:  # the host's entry is empty
                objects.append(rest[offset : offset + size])
        rest = rest[max(at, end) :]
    return objects


def _core(target: Target, kernel: dict[str, Any]) -> Core:
    defines = target.defines()
    number, wave = int(str(defines["AL_GFX_ID"]), 16), kernel[".wavefront_size"]
    if number < 0x1000:
        if number == 0x90A or number >= 0x940 or target.arch == "gfx9-4-generic":
            return Core(64, 8, 512, 8, (160 if number == 0x950 else 64) << 10, 16)
        return Core(64, 10, 256, 4, 64 << 10, 16)
    if 0x1250 <= number < 0x1300:
        return Core(32, 16, 1024, 16, 320 << 10, 16)
    first_rdna = 0x1010 <= number < 0x1030 or target.arch == "gfx10-1-generic"
    registers, granule = (1536, 24) if target.arch in _LARGE_REGISTER_FILE else (1024, 8 if first_rdna else 16)
    cus = 2 if kernel.get(".workgroup_processor_mode", True) else 1
    return Core(
        wave, 20 if first_rdna else 16, registers * 32 // wave, granule * 32 // wave, cus << 16, 16 * cus, 2 * cus
    )


def _disassemble(path: Path, target: Target, near: Sequence[str]) -> dict[str, str]:
    """The instructions of each function. A disassembler that is too old skips some, and would give false counts."""
    rocm = os.environ.get("ROCM_PATH") or "/opt/rocm"
    refusals = ""
    for program in dict.fromkeys(tools.programs(_OBJDUMPS, near, [f"{rocm}/llvm/bin"])):
        try:
            text = tools.output(program, "--disassemble", f"--mcpu={target.arch}", path)
        except AuditError as error:
            refusals += f"\n  {error}"
            continue
        if not re.search(r"^\t(\.long|<unknown>)", text, re.M):
            return {
                name: body.replace("\n\t", "\n") for name, body in re.findall(r"^\w+ <(.+)>:((?:\n\t.*)*)", text, re.M)
            }
        refusals += f"\n  {program} does not know some of its instructions"
    raise AuditError(
        f"auditing {target} needs an llvm-objdump as new as the compiler: "
        f"install ROCm's LLVM, or apt-get install llvm-22{refusals}"
    )


def kernels(path: Path, target: Target, near: Sequence[str]) -> list[Kernel]:
    functions = _disassemble(path, target, near)
    found = []
    for kernel in metadata(path.read_bytes())["amdhsa.kernels"]:
        core = _core(target, kernel)
        vgprs, sgprs = kernel[".vgpr_count"], kernel[".sgpr_count"]
        lds, threads = kernel[".group_segment_fixed_size"], kernel[".max_flat_workgroup_size"]
        occupancy = core.occupancy(vgprs, lds, threads)
        if int(target.defines()["AL_GFX"]) < 10:  # the waves of a SIMD share its 800 SGPRs
            occupancy = min(occupancy, 800 // max(sgprs, 1))
        found.append(
            Kernel(
                name=kernel[".name"],
                max_threads=threads,
                vgprs=vgprs,
                sgprs=sgprs,
                lds=lds,
                scratch=kernel[".private_segment_fixed_size"],
                dynamic_stack=kernel.get(".uses_dynamic_stack", False),
                spills=kernel.get(".vgpr_spill_count", 0) + kernel.get(".sgpr_spill_count", 0),
                occupancy=occupancy,
                max_occupancy=core.max_waves,
                instructions=count(INSTRUCTIONS, functions[kernel[".name"]]),
                loop=loop._asdict() if (loop := matrix_loop(functions[kernel[".name"]])) else None,
            )
        )
    return found
