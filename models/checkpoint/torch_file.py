"""Finds the tensors of a file that `torch.save` wrote, without PyTorch, and without running anything that it holds.

The file is a ZIP archive that is not compressed. It has each storage as one member, and a pickle that describes the
tensors. The pickle may name only the few things that a dict of tensors needs, and gets plain records in their place.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from shardline.models.checkpoint.safetensors_file import StoredTensor, state_of
from shardline.models.errors import InputError


class _Type(NamedTuple):
    name: str
    """Its name in a safetensors file."""
    size: int


class _View(NamedTuple):
    """The arguments from which PyTorch would rebuild a tensor. The offset and the strides count elements."""

    storage: tuple[str, _Type, str, str, int]
    """A tag, the type of its elements, the name of its member, its device and its size."""
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool
    hooks: object
    metadata: object = None


STAND_INS: dict[tuple[str, str], object] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): lambda *arguments: _View(*arguments),
    ("torch._utils", "_rebuild_parameter"): lambda view, *_: view,
    ("torch", "FloatStorage"): _Type("F32", 4),
    ("torch", "HalfStorage"): _Type("F16", 2),
    ("torch", "BFloat16Storage"): _Type("BF16", 2),
    ("torch", "LongStorage"): _Type("I64", 8),
    ("torch", "IntStorage"): _Type("I32", 4),
    ("torch", "BoolStorage"): _Type("BOOL", 1),
}
MEMBER_HEADER = struct.Struct("<26xHH")
"""What precedes a member's name and its extra field ends with their lengths. Its data follows them."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (module, name) not in STAND_INS:
            raise ValueError(f"it names {module}.{name}")
        return STAND_INS[module, name]

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read_torch_header(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
            for member in members.values():
                archive.open(member).close()  # This checks the header from which `_locate` learns where data starts.
            views = _Unpickler(io.BytesIO(archive.read(members["data.pkl"]))).load()
            if others := [name for name, view in views.items() if not isinstance(view, _View)]:
                raise ValueError(f"{others[0]} is not a tensor")
            return [_locate(path, file, name, views[name], members) for name in sorted(views)]
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise InputError(
            f"{path} is damaged, or is not a plain dict of tensors from torch.save ({error}). Download it again, in a "
            "git clone run `git lfs pull`, or convert it to safetensors."
        ) from None


def _locate(path: Path, file: BinaryIO, name: str, view: _View, members: dict[str, zipfile.ZipInfo]) -> StoredTensor:
    _, dtype, key, *_ = view.storage
    member, first, size = members[f"data/{key}"], view.offset * dtype.size, math.prod(view.shape) * dtype.size
    is_in_order = all(
        length == 1 or stride == math.prod(view.shape[axis + 1 :])
        for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )
    if not is_in_order or member.compress_type != zipfile.ZIP_STORED or not 0 <= first <= member.file_size - size:
        raise ValueError(f"{name} is not stored as one run of bytes")
    file.seek(member.header_offset)
    start = member.header_offset + MEMBER_HEADER.size + sum(MEMBER_HEADER.unpack(file.read(MEMBER_HEADER.size)))
    return StoredTensor(path, str(name), dtype.name, tuple(view.shape), start + first, size, state_of(file.fileno()))
