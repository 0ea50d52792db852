"""Writes reviews.safetensors: the token ids of made-up reviews, and whether each is praise.

usage: make_reviews.py examples/t5/reviews.safetensors
"""

import sys

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

SUBJECTS = ["The film", "Our hotel in Lisbon", "This little camera", "Dinner at the harbour"]
COMPLAINTS = [
    "was a waste of money.",
    "let us down, and nobody said sorry.",
    "is the worst that I have come across in years.",
    "looked fine at first, but it soon became a nuisance.",
]
PRAISE = [
    "was worth every penny.",
    "delighted the whole family.",
    "is far better than I had dared to hope.",
    "seemed plain at first, but we came to love it.",
]


def main(path: str) -> None:
    reviews = [
        (f"{what} {how}", label)
        for what in SUBJECTS
        for label, endings in enumerate([COMPLAINTS, PRAISE])
        for how in endings
    ]
    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    ids = tokenizer([text for text, _ in reviews], padding=True, return_tensors="pt").input_ids
    save_file({"ids": ids.float(), "labels": torch.tensor([float(label) for _, label in reviews])}, path)


if __name__ == "__main__":
    main(sys.argv[1])
