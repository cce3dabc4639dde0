"""The four methods on the shipped ResNet-20: time, MACs, file size and accuracy, in reports/methods.

    python -m benchmarks.four_methods --data cifar10

It runs `edgepack sweep` in the folder `--work`, and makes a table of what that found.
"""

import argparse
from functools import partial
from pathlib import Path

import edgepack
from benchmarks.studies import REPORTS, write_study
from benchmarks.tables import markdown
from edgepack.util.files import write_atomic
from edgepack.util.formatting import number


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--board", default="odroid")
    parser.add_argument("--epochs", type=int, default=0, help="a binary network is at chance without any")
    parser.add_argument("--work", type=Path, default=Path("build/four-methods"))
    parser.add_argument("--out", type=Path, default=REPORTS / "methods")
    args = parser.parse_args(arguments)

    sweep = partial(edgepack.sweep, "resnet20", args.board, data=args.data, threads=1, epochs=args.epochs)
    *records, packed = sweep(args.work, methods=["lowrank", "basis", "dct"], flops=[0.5], ratio=[8])
    # Only a plain conversion may go untrained, and the other methods must not be plain.
    records += [sweep(args.work / "binary", methods="binary", plain=True)[1], packed]
    tuning = f"{args.epochs} epochs of fine-tuning" if args.epochs else "no fine-tuning"
    title = f"The four methods on ResNet-20, with {tuning}"
    write_study(records, args.out, title, ("network", "accuracy"))

    edgepack.save("resnet20", args.work / "models" / "dense.epk")
    rows = []
    for record in records:
        name = record.model.removeprefix("resnet20").lstrip("-") or "dense"
        size = next(args.work.glob(f"**/models/{name}.epk")).stat().st_size
        rows.append([name, f"{size / 1e3:,.0f}", number(record.weight_bytes / 1e3)])
    sizes = markdown("Sizes", ["Model", "File, kB", "Weights in the program, kB"], rows).removeprefix("#")
    page = args.out / "README.md"
    write_atomic(page, page.read_text().replace("## How well time", f"{sizes}## How well time"))


if __name__ == "__main__":
    main()
