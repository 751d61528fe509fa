"""Stored object code: the kernels that a wheel contains, and the disk cache of all others.

Both hold entries of one format. An entry's filename identifies everything that it was compiled
from, and its directory identifies the processor. The cache's contents are executed, so it is
private to its owner. Without a usable cache, each process compiles the kernels again.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

lazy from platformdirs import user_cache_dir

from polylsq import _kernels
from polylsq._kernels.jit.signatures import CHECK_BOUNDS
lazy from polylsq._core.filesystem import write_atomically

_SOURCE_ROOT = Path(_kernels.__file__).parent
_PRECOMPILED_ROOT = _SOURCE_ROOT / "precompiled"  # exists only in a wheel
# Everything after `from` or `import`, including parenthesised and continued lines.
_IMPORT_STATEMENT = re.compile(rb"\n[ ]*+(?:lazy )?(?:from|import) ((?:[^\n(\\]+|\\\n|\([^)]*\))*)")
_DIGEST_SIZE = hashlib.sha256().digest_size


class Key(NamedTuple):
    """Identifies an entry, which is stale once `module_names` or their imports change."""

    name: str
    module_names: tuple[str, ...]
    signature: object  # compared by its repr


def _stat_sources(directory: Path | str = _SOURCE_ROOT) -> dict[str, tuple[int, int]]:
    """Return the modification time and size of each source file below `directory`, by path."""
    sources = {}
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                sources[entry.path] = entry.stat().st_mtime_ns, entry.stat().st_size
            elif entry.is_dir() and entry.name not in ("__pycache__", _PRECOMPILED_ROOT.name):
                sources |= _stat_sources(entry.path)
    return sources


# After an upgrade under a running process, the files differ from the modules that it compiles.
_SOURCES_AT_IMPORT = _stat_sources()


@functools.cache
def get_directory(target: str) -> Path | None:
    """Return the directory for the `target` processor, or None if there is no private one."""
    user_id = os.geteuid() if hasattr(os, "geteuid") else None
    key = f"{user_id} {_identify_numba()!r} {target}"
    try:
        root = os.environ.get("POLYLSQ_CACHE_DIR") or user_cache_dir("polylsq")
        directory = Path(root, hashlib.sha256(key.encode()).hexdigest()[:20])
        directory.mkdir(0o700, parents=True, exist_ok=True)
        return directory if _is_private(directory.stat()) else None
    except OSError, RuntimeError:  # RuntimeError means that there is no home directory
        return None


def read_precompiled(cpu: str, key: Key) -> bytes | None:
    """Return the wheel's object code for `cpu`, which is as trusted as the installed sources."""
    return read_entry(_PRECOMPILED_ROOT / cpu, key, require_private=False)


def read_entry(directory: Path | None, key: Key, require_private: bool = True) -> bytes | None:
    """Return the stored object code, unless it is absent, stale, corrupt or not private."""
    if directory is None or not directory.is_dir() or _have_sources_changed():
        return None
    try:
        filename = _compute_filename(key)
        with (directory / filename).open("rb") as file:
            if require_private and not _is_private(os.fstat(file.fileno())):
                return None
            digest, code = file.read(_DIGEST_SIZE), file.read()
    except OSError:
        return None
    return code if digest == _compute_digest(filename, code) else None


def write_entry(directory: Path | None, key: Key, code: bytes) -> None:
    if directory is None or _have_sources_changed():
        return
    with contextlib.suppress(OSError):
        filename, contents = encode_entry(key, code)
        with write_atomically(directory / filename) as temporary_path:
            temporary_path.chmod(0o600)
            temporary_path.write_bytes(contents)


def encode_entry(key: Key, code: bytes) -> tuple[str, bytes]:
    """Return the filename and the contents of the entry for `code`."""
    filename = _compute_filename(key)
    return filename, _compute_digest(filename, code) + code


def _have_sources_changed() -> bool:
    return _stat_sources() != _SOURCES_AT_IMPORT


def _is_private(file_status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # on Windows, the profile's access control list applies
        return True
    return file_status.st_uid == os.geteuid() and not file_status.st_mode & (
        stat.S_IWGRP | stat.S_IWOTH
    )


def _identify_numba() -> bytes:
    """Read Numba's version file, which is much faster than importing it or its metadata."""
    spec = PathFinder.find_spec("numba")
    with contextlib.suppress(OSError):
        if spec and spec.origin:
            return Path(spec.origin).with_name("_version.py").read_bytes()
    return b""


def _compute_digest(filename: str, code: bytes) -> bytes:
    return hashlib.sha256(filename.encode() + code).digest()


def _compute_filename(key: Key) -> str:
    # The size of an object's header fixes where kernels find an array's fields.
    build = sys.platform, object.__basicsize__, CHECK_BOUNDS, key.signature
    digests = sorted(_hash_dependencies(key.module_names, tuple(_SOURCES_AT_IMPORT)))
    digest = hashlib.sha256(repr(build).encode() + b"".join(digests))
    return f"{key.name}-{digest.hexdigest()[:20]}"


def _hash_dependencies(module_names: tuple[str, ...], paths: tuple[str, ...]) -> list[bytes]:
    """Return the digests of the modules, and of all those in `paths` that they import.

    Any word of an import statement that is the name of a module or package counts as importing
    it. That covers every form of import, and is much faster than parsing.
    """
    unvisited = _group_by_module_name(paths).copy()
    digests, pending = [], [name.rpartition(".")[2] for name in module_names]
    while pending:
        for path in unvisited.pop(pending.pop(), ()):
            digest, imported_names = _scan_module(path)
            digests.append(digest)
            pending += imported_names
    return digests


@functools.cache
def _group_by_module_name(paths: tuple[str, ...]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        *_, package, module = path.removesuffix(".py").rsplit(os.sep, 2)
        groups.setdefault(package if module == "__init__" else module, []).append(path)
    return groups


@functools.cache
def _scan_module(path: str) -> tuple[bytes, set[str]]:
    """Return the digest of the source, and the words of its import statements."""
    source = Path(path).read_bytes().replace(b"\r\n", b"\n")
    statements = b" ".join(_IMPORT_STATEMENT.findall(b"\n" + source)).decode()
    names = set(re.findall(r"\w+", statements))
    if ". import" in statements:  # this imports the enclosing package without naming it
        names.update(Path(path).parent.parts)
    return hashlib.sha256(source).digest(), names
