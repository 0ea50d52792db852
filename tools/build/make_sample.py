"""Writes the embedded sample of Fashion-MNIST.

usage: make_sample.py FOLDER_OF_IDX_FILES framework/data/sample/fashion_mnist.png
"""

import gzip
import sys
from pathlib import Path

from PIL import Image

SIDE = 28
CLASSES = 10


def first_of_each_class(folder: Path, split: str, per_class: int) -> bytes:
    """Images whose labels run 0 to 9 again and again."""
    pixels = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())[8:]
    members = [[i for i, label in enumerate(labels) if label == wanted][:per_class] for wanted in range(CLASSES)]
    return b"".join(pixels[i * SIDE**2 : (i + 1) * SIDE**2] for row in zip(*members, strict=True) for i in row)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    column = first_of_each_class(source, "train", 700) + first_of_each_class(source, "t10k", 150)
    Image.frombytes("L", (SIDE, len(column) // SIDE), column).save(sys.argv[2], optimize=True)
