"""Text and recipes small enough to train on in a test."""

import random

import yaml

WORDS = ["the", "a", "cat", "dog", "sees", "likes", "naïve", "café", "漢字", "runs", "sleeps"]
WORDS += ["under", "over", "tree", "house", "river"]


def prose(seed, sentences=300):
    rng = random.Random(seed)
    lines = (" ".join(rng.choices(WORDS, k=rng.randint(3, 9))) + "." for _ in range(sentences))
    return "\n".join(lines) + "\n"


def write_corpus(folder, documents=3, sentences=300):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(documents):
        (folder / f"{seed}.txt").write_text(prose(seed, sentences), encoding="utf-8")
    return folder


def write_babi(folder):
    lines = [
        "Ada went to the kitchen.",
        "Bo went to the office.",
        "Where is Ada? \tkitchen\t1",
        "Ada went to the garden.",
        "Where is Ada?\tgarden\t4",
    ]
    story = "".join(f"{n} {line}\n" for n, line in enumerate(lines, 1))
    for split in ("train", "test"):
        (folder / f"qa1_places_{split}.txt").write_text(story * 2)
    return folder


MODEL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "layers": [
        {"mixer": "gated_deltanet", "num_heads": 2, "ccq": True},
        {"mixer": "attention", "num_heads": 2},
    ],
}
TRAIN = {"steps": 8, "batch_size": 4, "precision": "fp32", "optimizer": {"name": "muon"}}
TEXT = {
    "model": MODEL,
    "data": {"vocab_size": 300, "holdout": 0.2},
    "train": {**TRAIN, "length": 16},
    "eval": {"lengths": [16, 32], "limit": 4},
}
PAIRS = {
    "model": MODEL,
    "data": {"task": "joint", "keys": 16},
    "train": {**TRAIN, "length": 4, "min_length": 1},
    "eval": {"lengths": [4, 8], "limit": 16},
}


def write_recipe(path, values):
    path.write_text(yaml.safe_dump(values, sort_keys=False))
    return path
