"""Files from Hugging Face. Its client keeps them, so each is fetched once."""

import json
from collections import Counter
from pathlib import Path

from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note, step

WEIGHTS = "model.safetensors"
# timm's repositories leave ImageNet's class names out, and this one lists them.
_IMAGENET_NAMES = "microsoft/resnet-50", "config.json", "34c2154c194f829b11125337b98c8f5f9965ff19"


def fetch(repository: str, file: str, revision: str | None = None, *, remedy: str = "") -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        if isinstance(kept := try_to_load_from_cache(repository, file, revision=revision), str):
            return Path(kept)
        with step(f"Fetching {file} of {repository}"):
            return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # The hub's HTTP client and its storage back end each raise their own kinds.
        cause = str(error).strip().partition("\n")[0]
        raise EdgepackError(
            f"cannot fetch {file} of {repository} from Hugging Face: {cause}\n{remedy}"
        ) from error


def imagenet_classes() -> tuple[str, ...] | None:
    """The first of each class's synonyms, with its number where two classes share that."""
    try:
        listed = json.loads(fetch(*_IMAGENET_NAMES).read_bytes())["id2label"]
    except EdgepackError:
        note("ImageNet's class names could not be fetched from Hugging Face, so classes go by number.")
        return None
    names = [listed[str(number)].partition(",")[0] for number in range(len(listed))]
    uses = Counter(name.casefold() for name in names)
    return tuple(name if uses[name.casefold()] == 1 else f"{name} ({n})" for n, name in enumerate(names))
