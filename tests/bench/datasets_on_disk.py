"""Small made-up data sets, written as their publishers lay them out."""

import pickle

import numpy as np
from PIL import Image

from bench.papers.cifar10_data import CLASSES


def cifar10(folder, layout):
    """Returns the images and labels, of which the last ten are the test set."""
    x = np.random.default_rng(0).integers(256, size=(60, 3, 32, 32), dtype=np.uint8)
    y = np.arange(60, dtype=np.uint8) % 10
    if layout == "pictures":
        for i, (image, label) in enumerate(zip(x, y, strict=True)):
            own = folder / ("train" if i < 50 else "test") / CLASSES[label]
            own.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(own / f"{i}.png")
        return x, y
    folder /= "cifar-10-batches-" + ("py" if layout == "pickle" else "bin")
    folder.mkdir(parents=True)
    names = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    for name, rows, labels in zip(names, x.reshape(6, 10, -1), y.reshape(6, 10), strict=True):
        if layout == "pickle":
            (folder / name).write_bytes(pickle.dumps({"data": rows, "labels": labels.tolist()}, 2))
        else:
            np.c_[labels, rows].tofile(folder / f"{name}.bin")
    return x, y


def camvid(folder):
    """Sky over road, beside some void. Returns the last test image and its labels."""
    rng, labels = np.random.default_rng(0), np.zeros((36, 48), np.uint8)
    labels[17:], labels[:, :7] = 3, 11
    for part in ("train", "val", "test"):
        for i in range(2):
            image = 20 * labels[..., None] + rng.integers(30, size=(36, 48, 3), dtype=np.uint8)
            for name, pixels in ((part, image), (f"{part}annot", labels)):
                (folder / name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / name / f"{i}.png")
    return image, labels


def movielens(folder):
    """Each user likes most of one of four genres."""
    rng = np.random.default_rng(0)
    rows = [
        (user, item, 5 if item % 4 == user % 4 else 2, 881250949)
        for user in range(120)
        for item in np.flatnonzero(rng.random(120) < 0.7)
    ]
    folder.mkdir(exist_ok=True)
    np.savetxt(folder / "u.data", rows, fmt="%d", delimiter="\t")
    return folder / "u.data"


def trec(folder, line=lambda label, text: f"{label}:other {text}"):
    folder.mkdir(exist_ok=True)
    labels = "ABBR", "DESC", "ENTY", "HUM", "LOC", "NUM"
    lines = [line(labels[i % 6], f"What is {labels[i % 6].lower()} {i % 7} ?") for i in range(60)]
    for name in ("train_5500.label", "TREC_10.label"):
        (folder / name).write_text("\n".join(lines) + "\n")


def mpqa(folder):
    folder.mkdir(exist_ok=True)
    (folder / "mpqa.all").write_text("".join(f"{i % 2} phrase {i % 50}\n0 \n" for i in range(99)))


def shakespeare(folder):
    folder.mkdir(exist_ok=True)
    (folder / "input.txt").write_text("To be, or not to be, that is the question.\n" * 5000)
