"""The instructions that a profile's kernels may use, and how a CPU tells that it has them."""

from typing import NamedTuple

from tvm.target import Target, codegen

from edgepack.hardware.core import Core
from edgepack.hardware.profile import Isa, Profile


class Feature(NamedTuple):
    name: str
    word: str
    """This names a word of `ep_feature` in runtime/model.h."""
    bit: int


def _x86(word: str, bits: dict[str, int]) -> dict[str, Feature]:
    return {name: Feature(name.upper(), word, bit) for name, bit in bits.items()}


# By LLVM's names, the most telling first. The bits are those of Linux's asm/hwcap.h, and of CPUID.
_FEATURES: dict[Isa, dict[str, Feature]] = {
    "aarch64": {
        "dotprod": Feature("the dot product", "HWCAP", 20),
        "fullfp16": Feature("fp16 arithmetic", "HWCAP", 10),
        "rdm": Feature("ARMv8.1's vector multiplies", "HWCAP", 12),
        "fp16fml": Feature("widening fp16 multiplies", "HWCAP", 23),
        "sve": Feature("SVE", "HWCAP", 22),
        "sve2": Feature("SVE2", "HWCAP2", 1),
        "i8mm": Feature("int8 matrix multiplies", "HWCAP2", 13),
    },
    "armv7": {
        # No bit stands for ARMv8 in 32 bits, but every such core from Arm has its CRC instructions.
        "fp-armv8": Feature("ARMv8's instructions", "HWCAP2", 4),
        "neon": Feature("NEON", "HWCAP", 12),
        "vfp4": Feature("fused multiply-adds", "HWCAP", 16),
        "hwdiv-arm": Feature("integer division", "HWCAP", 17),
    },
    "x86_64": {
        # XCR0 says which registers Linux saves, without which an instruction faults even if the CPU has it.
        "avx512f": Feature("AVX-512", "XCR0", 7),
        "avx": Feature("AVX", "XCR0", 2),
        **_x86("LEAF1_ECX", {"ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}),
        **_x86("LEAF1_ECX", {"f16c": 29}),
        **_x86("LEAF7_EBX", {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512dq": 17, "avx512bw": 30, "avx512vl": 31}),
        **_x86("LEAF7_ECX", {"avx512vbmi": 1, "avx512vnni": 11, "avx512bitalg": 12, "avx512vpopcntdq": 14}),
        **_x86("EXTENDED_ECX", {"lzcnt": 5, "xop": 11, "fma4": 16}),
    },
}


def needed_features(profile: Profile) -> list[Feature]:
    """Return the features that LLVM takes the profile's core to have."""
    allowed = codegen.llvm_get_cpu_features(Target(Core.of(profile).llvm_target()))
    return [feature for name, feature in _FEATURES[profile.isa].items() if name in allowed]
