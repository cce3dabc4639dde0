"""A Program as C source: the `ep_the_model` of `runtime/model.h`."""

from collections.abc import Iterable, Mapping

import numpy as np

from edgepack.compiler.features import needed_features
from edgepack.compiler.program import Call, Picture, Port, Program
from edgepack.formats.head import Field, Head
from edgepack.hardware.profile import Profile
from edgepack.util.dtype import FLOAT32

# Aligned to a page, so that how the weights fall into cache sets does not depend on the code's size.
_WEIGHTS = r"""
__asm__(".pushsection .rodata.weights, \"a\"\n"
        ".balign 4096\n"
        ".hidden ep_weights\n"
        "ep_weights: .incbin \"weights.bin\"\n"
        ".popsection");
extern const unsigned char ep_weights[] __attribute__((visibility("hidden")));
"""


def _braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _named(fields: Mapping[str, object]) -> str:
    return _braced(f"\n.{name} = {value}" for name, value in fields.items())


def _text(text: str) -> str:
    """Return a C string in which every byte is an escape, so that nothing in a user's text can be code."""
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode(errors="replace")) + '"'


def _array(c_type: str, items: Iterable[object]) -> str:
    body = _braced(items)
    return "NULL" if body == "{}" else f"(const {c_type}[]){body}"


def _call(call: Call) -> str:
    args = _array("ep_arg", (f"{{EP_{arg.space.upper()}, {arg.offset}}}" for arg in call.args))
    fields = [call.symbol, args, len(call.args), call.rounds, len(call.tasks), _array("int32_t", call.tasks)]
    fields += [int(call.shared_scratch), call.trace_offset, call.trace_bytes]
    return f"\n{_braced(fields)}"


def _tensor(port: Port) -> str:
    element = np.dtype(port.dtype.array)
    if 8 * element.itemsize != port.dtype.bits:
        raise ValueError(f"a port cannot hold packed elements, as those of {port.dtype.name} are")
    dtype = [f'"{element.name}"', f'"{element.str}"', element.itemsize]
    return _braced(
        [port.offset, len(port.shape), _braced(port.shape or [1]), _braced(dtype), _text(port.name)]
    )


def _picture(picture: Picture) -> str:
    steps = picture.steps
    fields = {name: value for name, value in vars(picture).items() if name not in ("shape", "steps")}
    fields |= dict(zip(("channels", "height", "width"), picture.shape[1:], strict=True))
    fields |= {"across": _braced(picture.across), "down": _braced(picture.down)}
    fields |= {"outer": _braced(picture.outer[::-1]), "window": _braced(picture.window)}
    fields |= {"bgr": int(steps.bgr), "bicubic": int(steps.interpolation == "bicubic")}
    fields |= {"resize": steps.resize or 0, "fit": f"EP_{steps.fitting.upper()}"}
    return f"&(const ep_picture){_named(fields)}"


def _head(head: Head, outputs: tuple[Port, ...]) -> str:
    fields = {name: value for name, value in vars(head).items() if value is not None}
    for name, value in fields.items():
        if isinstance(value, Field):
            fields[name] = _braced([outputs[value.output].offset + FLOAT32.nbytes(value.start), *value[2:]])
    fields |= {"task": f"EDGEPACK_{head.task.upper()}", "activation": f"EP_{head.activation.upper()}"}
    fields |= {"centred": int(head.centred), "units": _braced(head.units), "label_count": len(head.labels)}
    fields |= {"anchors": _array("float", head.anchors), "variances": _braced(head.variances)}
    fields |= {"y_first": int(head.y_first), "end_to_end": int(head.end_to_end)}
    fields |= {"keypoint_shape": _braced(head.keypoint_shape), "keypoint_units": _braced(head.keypoint_units)}
    return _named(fields | {"labels": _array("char *const", map(_text, head.labels))})


def _features(profile: Profile) -> list[str]:
    built = f"the model was built for {profile.name} ({profile.core})"
    remedy = "build it for this board, as `edgepack deploy --board auto` does"
    return [
        _braced([f"EP_{word}", bit, _text(f"{built}, and this CPU lacks {name}; {remedy}")])
        for name, word, bit in needed_features(profile)
    ]


def model_table(program: Program, profile: Profile) -> str:
    picture, features = program.picture, _features(profile)
    symbols = dict.fromkeys(call.symbol for call in (*program.calls, program.setup) if call)
    symbols |= dict.fromkeys(picture.across + picture.down if picture else [])
    if not all(symbol.isascii() and symbol.isidentifier() for symbol in symbols):
        raise ValueError(f"kernel symbols must be C identifiers: {list(symbols)}")
    fields = {
        "calls": _array("ep_call", map(_call, program.calls)),
        "call_count": len(program.calls),
        "setup": _array("ep_call", [_call(program.setup)] if program.setup else []),
        "unpacked_bytes": program.unpacked_bytes,
        "inputs": _array("ep_tensor", map(_tensor, program.inputs)),
        "input_count": len(program.inputs),
        "outputs": _array("ep_tensor", map(_tensor, program.outputs)),
        "output_count": len(program.outputs),
        "weights": "ep_weights",
        "weight_bytes": program.weight_bytes,
        "arena_bytes": program.arena_bytes,
        "zeros_bytes": program.zeros_bytes,
        "thread_scratch_bytes": program.thread_scratch_bytes,
        "shared_scratch_bytes": program.shared_scratch_bytes,
        "cpu_part": profile.cpu_part,
        "threads": profile.cores,
        "features": _array("ep_feature", features),
        "feature_count": len(features),
        "picture": _picture(picture) if picture else "NULL",
        "no_picture": _text(program.no_picture),
        "head": _head(program.head, program.outputs) if program.head else "{0}",
        "takes_pixels": int(program.takes_pixels),
        "sieve_offset": program.sieve_offset,
        "sifted_calls": program.sifted_calls,
    }
    return "\n".join(
        [
            '#include "model.h"',
            _WEIGHTS,
            *(
                f"int32_t {symbol}(void **, void *, int32_t, int32_t, int32_t, int32_t);"
                for symbol in symbols
            ),
            f"const ep_model ep_the_model = {_named(fields)};\n",
        ]
    )
