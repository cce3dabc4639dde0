"""Write small unlabelled pictures for `make demo`, cut at random from scikit-image's photographs."""

import random
import sys
from pathlib import Path

import skimage
from PIL import Image

PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")


def main(folder: Path, count: int = 1000) -> None:
    photographs = [Image.open(Path(skimage.data_dir, name)).convert("RGB") for name in PHOTOGRAPHS]
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        photograph = rng.choice(photographs)
        side = rng.randint(min(photograph.size) // 3, min(photograph.size))
        left, top = (rng.randint(0, length - side) for length in photograph.size)
        photograph.resize((32, 32), box=(left, top, left + side, top + side)).save(folder / f"{number}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
