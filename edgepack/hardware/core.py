"""What the kernels need to know of a processor core."""

from dataclasses import dataclass, field

from edgepack.hardware.cost import CostModel
from edgepack.hardware.profile import Isa, Profile
from edgepack.util.dtype import BIT, FLOAT16, FLOAT32, INT8, DType

TRIPLES = {"armv7": "armv7a-linux-musleabihf", "aarch64": "aarch64-linux-musl", "x86_64": "x86_64-linux-musl"}
_IN_ORDER = ("cortex-a5", "cortex-a7", "cortex-a8", "cortex-a35", "cortex-a53", "cortex-a55")
INT8_BLOCKS = (8, 16)
"""The channels of int8 images are padded to multiples of these, on ARM and on x86."""

Pair = tuple[int, int]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@dataclass(frozen=True)
class Core:
    isa: Isa
    name: str
    features: tuple[str, ...]
    vector_bytes: int
    # The rest steers the choice of a schedule but not the code of one, so it is no part of a cache key.
    count: int = field(repr=False)
    """Schedules are chosen for this many threads."""
    l1_bytes: int = field(repr=False)
    cache_bytes: int = field(repr=False)
    """A strip's working set should fit a cache of this size."""
    costs: CostModel = field(repr=False, hash=False)

    @classmethod
    def of(cls, profile: Profile) -> "Core":
        """Return the profile's core, for all its threads and with no calibration."""
        return cls.priced_by(CostModel(profile, profile.cores))

    @classmethod
    def priced_by(cls, costs: CostModel) -> "Core":
        profile = costs.profile
        return cls(
            profile.isa,
            profile.core,
            profile.features,
            FLOAT32.nbytes(profile.vector_lanes),
            costs.threads,
            profile.l1_bytes,
            profile.l2_bytes,
            costs,
        )

    @property
    def is_arm(self) -> bool:
        return self.isa != "x86_64"

    @property
    def registers(self) -> int:
        return 32 if self.isa == "aarch64" or self.vector_bytes == 64 else 16

    @property
    def in_order(self) -> bool:
        return self.name in _IN_ORDER

    @property
    def may_be_a53(self) -> bool:
        """Return whether erratum 835769 may apply: a multiply-add after a load or store goes wrong."""
        return self.isa == "aarch64" and self.name in ("cortex-a53", "generic")

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.word_bytes

    @property
    def channel_block(self) -> int:
        """Return the lanes of a vector of 32-bit sums. Images pad their channels to a multiple of this."""
        return self.lanes(FLOAT32)

    def block(self, dtype: DType) -> int:
        """Return `channel_block` for an image of any type. int8 fills half a NEON register, or one of SSE."""
        return INT8_BLOCKS[not self.is_arm] if dtype == INT8 else self.sum_lanes(dtype)

    def sum_lanes(self, dtype: DType) -> int:
        """Return the lanes of a vector of sums for the type. Those of halves and bits have 16 bits."""
        return self.lanes(dtype if dtype in (FLOAT16, BIT) else FLOAT32)

    def padded(self, channels: int, dtype: DType = FLOAT32) -> int:
        return round_up(channels, self.block(dtype))

    def llvm_target(self) -> dict[str, object]:
        features = [
            *(["+neon"] if self.is_arm else []),
            *(["+fix-cortex-a53-835769"] if self.may_be_a53 else []),
            *self.features,
        ]
        target: dict[str, object] = {"kind": "llvm", "mtriple": TRIPLES[self.isa], "mcpu": self.name}
        if self.isa == "armv7":
            target["mfloat-abi"] = "hard"
            # Tuning for the A7, LLVM splits a multiply-add in two, which takes that core twice as long.
            features += ["-slowfpvfmx", "-vmlx-hazards"]
        return target | ({"mattr": features} if features else {})
