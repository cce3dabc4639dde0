"""Bundles of hand-made programs, which need neither torch nor the compiler."""

import hashlib
from dataclasses import replace

from edgepack.compiler.program import Arg, Call
from edgepack.formats.bundle import Bundle, KernelInfo, Manifest
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.cost import Work
from tests.runtime import programs

SHAPE = (1, 3, 7)


class Bundles:
    def __init__(self, folder):
        self._folder, self._made = folder, {}

    def get(self, board, rounds, then=None):
        """Computes `programs.expected(x, rounds)`; then it may `hang` or `crash`."""
        name = f"{board}-{rounds}-{then}"
        if name not in self._made:
            profile = load_profile(board)
            program = programs.example([programs.kernel_object(profile.isa, self._folder)], SHAPE, rounds)
            if then:
                program = replace(
                    program, calls=(*program.calls, Call(then, (Arg("arena", 0),), 1, (1,), False))
                )
            path = programs.linked(program, board, self._folder / name)
            kernel = {
                "kind": "other",
                "tuned": False,
                "binary": False,
                "weight_bytes": 0,
                "activation_bytes": 168,
                "work": Work.streaming("copy", 1, 1, 4, 4),
            }
            manifest = Manifest(
                model=f"rotate{rounds}",
                random_weights=False,
                board=board,
                isa=profile.isa,
                core=profile.core,
                input_shapes=[list(SHAPE)],
                output_shapes=[list(SHAPE)] * 2,
                macs=0,
                parameters=21,
                weight_bytes=program.weight_bytes,
                working_bytes=program.arena_bytes,
                traced=False,
                sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
                kernels=[
                    KernelInfo(layer=call.symbol, fused=[], kernel=call.symbol, macs=0, **kernel)
                    for call in program.calls
                ],
            )
            (path.parent / "bundle.json").write_text(manifest.model_dump_json())
            self._made[name] = Bundle(path.parent, manifest)
        return self._made[name]
