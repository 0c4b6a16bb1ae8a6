"""What the functions that save and load have in common."""

import io
import json
import os
import pickletools
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def check_arguments(caller: str, model: object, path: object, hint: str = "") -> None:
    if not isinstance(model, nn.Module) or not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"{caller} needs a module and a path, but got {type(model).__name__} and "
            f"{type(path).__name__}. Call it as {caller}(model, path).{hint}"
        )


def write_whole(path: str | os.PathLike[str], contents: bytes | memoryview) -> None:
    """Write a file. An existing one keeps its permissions, and lasts until the new one is whole."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist. Create it first.")
    exists = target.exists()
    if exists and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"Cannot write {path}: it is not an ordinary file. Pass a file's name.")
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {path}: it is read-only. Pass another name.")
    scratch = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with scratch.open("xb") as file:
            if exists:  # Set the permissions before writing any data.
                shutil.copymode(target, scratch)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def checksum(value: Any) -> int:
    """Return a checksum of any JSON value. Saving and loading the value does not change it."""
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def with_checksum(document: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in document.items() if key != "checksum"}
    return own | {"checksum": checksum(own)}


def check_checksum(document: Mapping[str, Any]) -> None:
    """Raise if the checksum is wrong. Files from earlier releases have none, and pass."""
    if "checksum" in document and document["checksum"] != with_checksum(document)["checksum"]:
        raise ValueError("its checksum is wrong")


def size_limit(tensors: Iterable[object]) -> int:
    """Return the most bytes that a file about these tensors can need: all in float64, and 16 MB."""
    return 2**24 + sum(8 * x.numel() + 2048 for x in tensors if isinstance(x, Tensor))


def read_at_most(file: io.BufferedIOBase, limit: int) -> bytes:
    """Read in pieces: one large read would allocate the whole limit at once."""
    pieces: list[bytes] = []
    while piece := file.read(2**20):
        pieces.append(piece)
        if len(pieces) > limit // 2**20 + 1:
            raise ValueError(f"it holds over {limit // 2**20} MB, more than this model could need")
    return b"".join(pieces)


def _rewritten(contents: bytes) -> bytes:
    """Return a new archive of the entries' names and data alone, with checksums.

    torch's reader checks nothing, and obeys fields of the index that Python's ignores.
    """
    copy = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(contents)) as archive, zipfile.ZipFile(copy, "w") as new:
        entries = archive.infolist()
        if sum(entry.file_size for entry in entries) > len(contents):
            raise ValueError("it is compressed, which torch.save never does")
        for entry in entries:
            if not entry.CRC:  # As after torch.serialization.set_crc32_options(False).
                del entry.CRC
            data = archive.read(entry)  # This compares the checksum, if there is one.
            if entry.filename.endswith("/data.pkl") and any(
                str(name).endswith(" bytearray") for _, name, _ in pickletools.genops(data)
            ):
                raise ValueError("it asks for memory that it has no data for")
            new.writestr(zipfile.ZipInfo(entry.filename), data)
    return copy.getvalue()


def pack(value: Any) -> bytes:
    """``torch.save``, with checksums even if torch has been told to leave them out."""
    torch.save(value, file := io.BytesIO())
    checked = torch.serialization.get_crc32_options()
    return file.getvalue() if checked else _rewritten(file.getvalue())


def unpack(contents: bytes) -> Any:
    """``torch.load``, which runs no code, after the checks that it leaves out."""
    return torch.load(io.BytesIO(_rewritten(contents)), map_location="cpu", weights_only=True)


def unloadable(reader: str, error: object) -> ValueError:
    cause = str(error).partition("\n")[0][:200].rstrip(".")
    return ValueError(
        f"Nothing was saved, since lbd.{reader} would refuse the file ({cause}). If training has "
        "diverged, go back to an earlier checkpoint."
    )


def damaged(path: object, writer: str, error: object, cure: str) -> ValueError:
    cause = str(error).partition("\n")[0][:200].rstrip(".")
    return ValueError(
        f"{path} is damaged, or did not come from lbd.{writer} ({cause}). Copy it again, or {cure}."
    )
