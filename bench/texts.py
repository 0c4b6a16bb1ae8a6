"""Small sets of text: TREC's questions (Li and Roth 2002), MPQA's opinions (Wiebe et al. 2005),
and Shakespeare's plays.
"""

from pathlib import Path
from typing import NamedTuple

from bench.report import BenchError

TREC = (
    "TREC is train_5500.label and TREC_10.label, with a class and a question on each line. Get "
    "them from https://cogcomp.seas.upenn.edu/Data/QA/QC/, and put them in the trec folder "
    "of --data."
)
SHAKESPEARE = (
    "Get data/tinyshakespeare from https://github.com/karpathy/char-rnn, and put that folder in "
    "--data."
)
MPQA = (
    "MPQA is mpqa.all, with 0 or 1 and a phrase on each line. Get data/mpqa.all from "
    "https://github.com/harvardnlp/sent-conv-torch, and put it in the mpqa folder of --data."
)
TREC_CLASSES = 6
# The second of each is the copy in github.com/harvardnlp/sent-conv-torch, with numbered classes.
_TREC_FILES = ("train_5500.label", "TREC.train.all"), ("TREC_10.label", "TREC.test.all")


class Questions(NamedTuple):
    texts: list[str]
    labels: list[int]


def _read(paths: list[Path], source: str) -> tuple[Path, str]:
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise BenchError(f"There is no {paths[0].name} in {paths[0].parent}. {source}")
    return path, path.read_text(encoding="utf-8-sig", errors="replace")  # TREC has one stray byte.


def trec(data: Path) -> tuple[Questions, Questions]:
    """Return the training and the test questions, with their coarse classes."""
    parts, classes = [], list[str]()
    for names in _TREC_FILES:
        path, text = _read([data / f / name for f in ("", "trec") for name in names], TREC)
        rows = [line.split(maxsplit=1) for line in text.splitlines() if line.strip()]
        labels = [row[0].partition(":")[0].upper() for row in rows]
        classes = classes or sorted(set(labels))
        if not rows or min(map(len, rows)) < 2 or len({*classes, *labels}) != TREC_CLASSES:
            raise BenchError(f"{path} does not hold questions of {TREC_CLASSES} classes. {TREC}")
        parts.append(Questions([row[1].strip() for row in rows], [*map(classes.index, labels)]))
    return parts[0], parts[1]


def mpqa(data: Path) -> tuple[Questions, Questions]:
    """Return phrases to train on, and every fifth to test on. Each phrase occurs once."""
    path, text = _read([data / folder / "mpqa.all" for folder in ("mpqa", "")], MPQA)
    rows = [row for line in text.splitlines() if len(row := line.split(maxsplit=1)) == 2]
    if {label for label, _ in rows} != {"0", "1"}:
        raise BenchError(f"{path} does not hold phrases of two classes. {MPQA}")
    labels = {phrase.strip(): int(label) for label, phrase in rows}
    tested = [*labels][::5]
    trained = [phrase for i, phrase in enumerate(labels) if i % 5]
    train, test = (
        Questions(part, [labels[phrase] for phrase in part]) for part in (trained, tested)
    )
    return train, test


def shakespeare(data: Path) -> str:
    paths = [data / folder / "input.txt" for folder in ("tinyshakespeare", "")]
    path, text = _read(paths, SHAKESPEARE)
    if len(text) < 200_000:
        raise BenchError(f"{path} has {len(text):,} characters, of a million. {SHAKESPEARE}")
    return text
