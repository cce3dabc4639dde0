"""ncnn's benchmark networks: their published times on real boards, and their counts under QEMU."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import peers
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.files import write_atomic
from edgepack.util.progress import track

_CORTEX_A17 = {"core": "cortex-a17", "cpu_part": 0xC0E, "l2_bytes": 1 << 20, "llc_bytes": 1 << 20}


def emulated_core(core: str) -> Profile:
    """Boards with the same core have the same caches here, and so share their counts."""
    if core == "cortex-a17":  # QEMU has none; the A15 runs the same instructions
        return load_profile("odroid").model_copy(update=_CORTEX_A17)
    names = {"cortex-a7": "pi2", "cortex-a53": "pi3", "cortex-a72": "pi4", "cortex-a76": "pi5"}
    if core not in names:
        raise EdgepackError(
            f"no profile emulates the core {core!r}; choose among cortex-a17, {', '.join(names)}"
        )
    return load_profile(names[core])


def read_table(data: Path, name: str) -> pd.DataFrame:
    try:
        return pd.read_csv(data / name)
    except (OSError, ValueError) as error:
        raise EdgepackError(
            f"cannot read {data / name}: {error}; see --help for what --data holds"
        ) from error


def counted(data: Path, store: Path, without: Sequence[str] = ()) -> pd.DataFrame:
    """The published times, each with its network's counts. Counts found in `store` are not made again."""
    times = read_table(data, "published.csv")
    times = times[~times.network.isin(without)]
    inputs = read_table(data, "inputs.csv").set_index("network")
    rows = []
    smallest_first = times.groupby("network").min_ms.transform("min").sort_values(kind="stable").index
    pairs = times.loc[smallest_first, ["core", "network"]].drop_duplicates().to_numpy()
    for core, network in track(pairs, "Counting ncnn's networks"):
        path = store / f"{core}-{network}.json"
        if not path.exists():
            shape = (1, *inputs.loc[network][["channels", "height", "width"]].to_numpy().tolist())
            write_atomic(path, json.dumps(_count(data / "models" / f"{network}.param", shape, core)))
        rows.append({"core": core, "network": network} | json.loads(path.read_text())["counts"])
    return times.merge(pd.DataFrame(rows))


def _count(model: Path, shape: tuple[int, ...], core: str) -> dict[str, object]:
    """As ncnn's own benchmark runs it: zero weights, inputs of 0.01, and fp16 wherever the core has it.

    There is no warm-up, which halves the work: these networks flush the caches in every inference anyway.
    """
    with tempfile.NamedTemporaryFile() as source:
        np.full(shape, 0.01, np.float32).tofile(source.name)
        task = peers.Task("ncnn", str(model.absolute()), None, source.name, shape, precision="fp16", warmup=0)
        counts = peers.count(task, emulated_core(core))
    return {"version": 1, "ncnn": peers.VERSIONS["ncnn"], "counts": asdict(counts)}
