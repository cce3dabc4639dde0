"""Parse input shapes, as users type them and as files declare them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from edgepack.graph.graph import Shape
from edgepack.graph.vocabulary import Unsupported, check_shape
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

_SIZE_KEYS = ("imgsz", "img_size", "image_size", "input_size")


def parse_shapes(shape: str | Sequence[Any]) -> list[Shape]:
    """Parse `1,3,224,224`, `1x3x224x224`, either in brackets, several joined by `;` or `+`, or sequences."""
    try:
        if isinstance(shape, str):
            parts = re.split(r"[;+]|(?<=[\])])[\s,]*(?=[\[(])", shape)
            return [check_shape([_size(n) for n in re.split("[,xX]", p.strip("()[] \t,"))]) for p in parts]
        if all(isinstance(size, int) for size in shape):
            return [check_shape(list(map(int, shape)))]
        return [each for part in shape for each in parse_shapes(part)]
    except (ValueError, TypeError, Unsupported) as error:
        cause = f" ({error})" if isinstance(error, Unsupported) else ""
        raise EdgepackError(
            f"{shape!r} is not a usable shape{cause}; write positive sizes, as in 1,3,224,224, "
            "and join those of several inputs with +"
        ) from error


def _size(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(text)
    return int(text)


def _pattern(sizes: Sequence[int | None]) -> str:
    return ",".join(str(size or "?") for size in sizes)


def _matched(declared: Mapping[str, Sequence[int | None]], given: Sequence[Shape]) -> dict[str, Shape]:
    """Match the given shapes to the inputs. Scalars, whose shape cannot be written, may be left out."""
    for names in (list(declared), [name for name, sizes in declared.items() if sizes]):
        if [len(declared[name]) for name in names] == list(map(len, given)):
            return dict(zip(names, given, strict=True))
    raise EdgepackError(
        f"the shape {[list(shape) for shape in given]} does not fit the model's inputs, "
        + " + ".join(map(_pattern, filter(None, declared.values())))
    )


def stated_shapes(
    declared: Mapping[str, Sequence[int | None]], metadata: Mapping[str, str]
) -> list[Shape] | None:
    """Return the shape of a lone picture of dynamic size, if the metadata has its height and width."""
    sizes = next(iter(declared.values()), ())
    text = next((value for key, value in metadata.items() if key.lower() in _SIZE_KEYS), "")
    found = re.fullmatch(r"[\[(]?\s*([1-9]\d{0,3})(?:\s*,\s*([1-9]\d{0,3}))?\s*[\])]?", text.strip())
    if len(declared) != 1 or len(sizes) != 4 or not found:
        return None
    size = int(found[1]), int(found[2] or found[1])
    for first, channels in ((2, sizes[1]), (1, sizes[3])):
        if channels in (1, 3, 4) and None in sizes[first : first + 2]:
            note(f"The input's size is dynamic; using the file's {size[1]}x{size[0]}. --shape sets another.")
            return [(1, channels, *size) if first == 2 else (1, *size, channels)]
    return None


def fix_input_shapes(
    declared: Mapping[str, Sequence[int | None]],
    given: Sequence[Shape] | None,
    refusals: list[tuple[str, str]],
) -> dict[str, Shape | None]:
    """Fill the dynamic axes (None) of a file's inputs from `--shape`. A dynamic batch alone becomes 1.

    Fixed axes stay as the file has them. An input that remains dynamic is added to `refusals`.
    """
    named = _matched(declared, given) if given else {}
    shapes: dict[str, Shape | None] = {}
    for name, sizes in declared.items():
        if name not in named and None in sizes[1:]:
            refusals.append(
                (f"a dynamic shape, {_pattern(sizes)} (fix it with --shape)", f"the input {name}")
            )
            shapes[name] = None
            continue
        if name not in named and None in sizes:
            note(f"The input {name} has a dynamic batch size; using 1. --shape sets another.")
        wanted = named.get(name, (1,) * len(sizes))
        shapes[name] = tuple(new if size is None else size for size, new in zip(sizes, wanted, strict=True))
    return shapes
