"""Pickles, read through an allow-list and without running any of the code that they name.

Even an allowed class is not imported. It becomes an inert stand-in that remembers its
arguments and state, so a ShardedTensor needs no process group and a tensor is not read.
"""

import io
import pickle
from collections import OrderedDict
from typing import Any

from olmo_resume.compat.stored import reading
from olmo_resume.errors import CheckpointError
from olmo_resume.storage.files import redact

STORAGE_DTYPES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
_SHARD = "torch.distributed._shard."
_ALLOWED = {
    "builtins": "dict set",
    "_codecs": "encode",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "numpy": "ndarray dtype",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "torch": " ".join(["Tensor", "device", *STORAGE_DTYPES, *STORAGE_DTYPES.values()]),
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": (
        "_rebuild_tensor_v2 _rebuild_parameter _rebuild_parameter_with_state "
        "_rebuild_wrapper_subclass"
    ),
    "torch.serialization": "_get_layout",
    "torch.distributed.remote_device": "_remote_device",
    _SHARD + "metadata": "ShardMetadata",
    _SHARD + "sharded_tensor.api": "ShardedTensor ShardedTensor.ProcessGroupState",
    _SHARD + "sharded_tensor.shard": "Shard",
    _SHARD + "sharded_tensor.metadata": (
        "ShardedTensorMetadata TensorProperties MEM_FORMAT_ENCODING"
    ),
    _SHARD + "sharding_spec.api": "EnumerableShardingSpec",
    _SHARD + "sharding_spec.chunk_sharding_spec": "ChunkShardingSpec",
    "torch.distributed.checkpoint.metadata": (
        "Metadata MetadataIndex TensorStorageMetadata ChunkStorageMetadata BytesStorageMetadata "
        "TensorProperties StorageMeta _MEM_FORMAT_ENCODING"
    ),
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "olmo_core.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.fsdp._flat_param": "_ShardParamInfo",
    "torch.distributed.fsdp.flat_param": "_ShardParamInfo",
}


class StandIn:
    """What a pickle would have built: `kind` is the name of the class or function."""

    kind = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any) -> "StandIn":
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __getitem__(self, attribute: str) -> Any:
        """An attribute of the real object, whether it had slots or a dictionary."""
        return (self.state[1] if isinstance(self.state, tuple) else self.state)[attribute]


class _AllowList:
    location: str

    def find_class(self, module: str, name: str) -> Any:
        module = "builtins" if module == "__builtin__" else module
        # Functions and classes are made anew, so that one pickle cannot alter them for the next.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "collections", "defaultdict":
                return lambda *_: {}
            case "torch", "Size":
                return lambda sizes: tuple(sizes)
            case "builtins", "getattr":  # How protocol 2 spells a nested class.
                return lambda owner, inner: self.find_class(
                    _SHARD + "sharded_tensor.api", f"{owner.kind}.{inner}"
                )
        if name not in _ALLOWED.get(module, "").split():
            raise CheckpointError(
                f"Refusing to read {redact(self.location)}: its pickle calls "
                f"{f'{module}.{name}'[:200]!a}, which is not on the allow-list. If you trust the "
                "file, load it with OLMo and save it again as an unsharded checkpoint."
            )
        return type(name, (StandIn,), {"kind": name})

    def persistent_load(self, reference: Any) -> Any:
        return reference


class _CUnpickler(_AllowList, pickle.Unpickler):
    pass


class _PythonUnpickler(_AllowList, pickle._Unpickler):
    """The C unpickler allocates gigabytes if one damaged byte reads as a large memo index."""


def unpickle(content: bytes, location: str, *, checksummed: bool = False) -> Any:
    unpickler = (_CUnpickler if checksummed else _PythonUnpickler)(io.BytesIO(content))
    unpickler.location = location
    with reading(location):
        return unpickler.load()
