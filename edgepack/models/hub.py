"""Fetch files from Hugging Face. Its client keeps them, so each is fetched once."""

import hashlib
import json
import re
from collections import Counter
from pathlib import Path

from edgepack.util.digests import checksum
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note, step

WEIGHTS = "model.safetensors"
# timm's repositories leave ImageNet's class names out, and this one lists them.
_IMAGENET_NAMES = "microsoft/resnet-50", "config.json", "34c2154c194f829b11125337b98c8f5f9965ff19"


def fetch(repository: str, file: str, revision: str | None = None, *, remedy: str = "") -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        kept = try_to_load_from_cache(repository, file, revision=revision)
        if isinstance(kept, str) and _is_whole(Path(kept)):
            return Path(kept)
        with step(f"Fetching {file} of {repository}"):
            return Path(
                hf_hub_download(repository, file, revision=revision, force_download=isinstance(kept, str))
            )
    except Exception as error:  # The hub's HTTP client and its storage back end each raise their own kinds.
        cause = str(error).strip().partition("\n")[0]
        raise EdgepackError(
            f"cannot fetch {file} of {repository} from Hugging Face: {cause}\n{remedy}"
        ) from error


def _is_whole(kept: Path) -> bool:
    """Check a cached file against its name, which is the SHA-256 of a large file, or git's hash."""
    name = kept.resolve().name
    if re.fullmatch("[0-9a-f]{40}", name):
        content = kept.read_bytes()
        return name == hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    return not re.fullmatch("[0-9a-f]{64}", name) or name == checksum(kept)


def imagenet_classes() -> tuple[str, ...] | None:
    """Return the first synonym of each class, with its number where two share that, or None if offline."""
    try:
        listed = json.loads(fetch(*_IMAGENET_NAMES).read_bytes())["id2label"]
    except EdgepackError:
        note("ImageNet's class names could not be fetched from Hugging Face, so classes go by number.")
        return None
    names = [listed[str(number)].partition(",")[0] for number in range(len(listed))]
    uses = Counter(name.casefold() for name in names)
    return tuple(name if uses[name.casefold()] == 1 else f"{name} ({n})" for n, name in enumerate(names))
