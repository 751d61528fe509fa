"""The container of a saved file: a ZIP archive of a JSON header and raw arrays.

This module writes and reads it, migrates older versions, and decides whether it may be replaced.
A total is a result merged from several inputs, and a digest is a hash that identifies one input.

No member is compressed and each is read once, so loading cannot allocate much more memory than the
size of the file. The archive's checksums cover every member.
"""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from polylsq._core.errors import DataError
lazy from polylsq._core.dataset import FIRST_ROWS_PREFIX
lazy from polylsq._output.serialization.fit_schema import (
    FIT,
    MOMENTS,
    SavedFit,
    SavedMoments,
    add_records_digest,
    get_record_section,
)
lazy from polylsq._output.serialization.tracker_schema import TRACKER, SavedTracker
lazy from polylsq._output.serialization.values import (
    Schema,
    UnsupportedFeatureError,
    decode_field,
    encode_field,
)

type SavedResult = SavedFit | SavedMoments | SavedTracker

FORMAT_VERSION = 2
OVERWRITE_HINT = "choose another name, or replace it with save(overwrite=True) (--overwrite)"
_SUFFIX = ".polylsq"
_HEADER_NAME = "polylsq.json"
_FIRST_NAME_OFFSET = 30  # of the first member's name in a ZIP archive
# What zipfile, json and the value constructors raise for malformed input.
_DECODING_ERRORS = (
    *(zipfile.BadZipFile, EOFError, OSError, RuntimeError, AssertionError),
    *(ValueError, TypeError, LookupError, ArithmeticError, AttributeError),
)


class LoadError(DataError):
    """A file cannot be loaded. The arguments are the problem and its remedy."""

    def __str__(self) -> str:
        return "; ".join(self.args)


def is_saved_file(path: str | os.PathLike[str]) -> bool:
    """Detect a saved file by its signature, or by its suffix if damaged. A pipe is not read."""
    if path == "-" or not (file := Path(path)).is_file():
        return False
    with file.open("rb") as stream:
        prefix = stream.read(_FIRST_NAME_OFFSET + len(_HEADER_NAME))
    is_zip = prefix.startswith(b"PK\x03\x04")
    has_header = is_zip and prefix[_FIRST_NAME_OFFSET:] == _HEADER_NAME.encode()
    return has_header or file.suffix == _SUFFIX


def write_archive(path: Path, saved: SavedResult) -> None:
    """The output is deterministic: every member has ZIP's default date, 1980."""
    buffers: list[Any] = []
    schemas = _get_schemas()
    kind = next(kind for kind in schemas if isinstance(saved, schemas[kind].tuple_type))
    node = encode_field(saved, schemas[kind], buffers)
    header = {"format": "polylsq", "version": FORMAT_VERSION, "kind": kind, "content": node}
    with path.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_HEADER_NAME), json.dumps(header, allow_nan=False))
            for index, buffer in enumerate(buffers):
                archive.writestr(zipfile.ZipInfo(str(index)), buffer.data)
        file.flush()
        os.fsync(file.fileno())  # the file may be about to replace the only copy of a running total


def read_archive(path: str | os.PathLike[str]) -> SavedResult:
    """Decode and validate a saved file of any supported version."""
    name, file_size = os.fspath(path), Path(path).stat().st_size
    if not is_saved_file(path):
        raise LoadError(f"{name} is not a saved file", "create one with save() or --save")
    with _translate_errors(name), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > file_size or any(
            member.compress_type != zipfile.ZIP_STORED or member.compress_size != member.file_size
            for member in members
        ):
            raise ValueError("its members are compressed, or larger than the file")
        unread = {member.filename: member for member in members}

        def read_member(member_name: str | int) -> bytes:
            return archive.read(unread.pop(str(member_name)))

        header = json.loads(read_member(_HEADER_NAME))
        _validate_header(header)
        content = _migrate_version_1(header) if header["version"] == 1 else header["content"]
        schema = _get_schemas()[header["kind"]]
        saved: SavedResult = decode_field(content, schema, "content", read_member)
        if unread:
            raise ValueError(f"its header does not refer to the member {min(unread)!r}")
        saved.validate()
        return saved


def _validate_header(header: dict[str, Any]) -> None:
    if header["format"] != "polylsq":
        raise ValueError(f"invalid field format={header['format']!r}")
    if type(version := header["version"]) is not int or version < 1:
        raise ValueError(f"invalid field version={version!r}")
    if version > FORMAT_VERSION:
        raise UnsupportedFeatureError(f"format version {version}")
    if unknown_keys := set(header) - {"format", "version", "kind", "content"}:
        raise UnsupportedFeatureError(f"the field {min(unknown_keys)!r}")
    if header["kind"] not in _get_schemas():
        raise UnsupportedFeatureError(f"the kind {header['kind']!r}")


def _get_schemas() -> dict[str, Schema]:
    """The schema of each kind. A module constant would defeat the lazy imports."""
    return {"fit": FIT, "moments": MOMENTS, "tracker": TRACKER}


@contextlib.contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedFeatureError as error:
        raise LoadError(
            f"{name} has {error!s:.80}, so a newer polylsq wrote it", "upgrade polylsq to read it"
        ) from None
    except ImportError as error:
        raise LoadError(
            f"{name} has dates or labels of {error.name}",
            f"to read it, run: pip install {error.name}",
        ) from None
    except _DECODING_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        cause = cause.partition("\n")[0] or "it is truncated"
        raise LoadError(
            f"{name} is damaged ({cause:.160})", "restore it from a backup, or create it again"
        ) from None


def check_overwrite(
    path: Path, is_tracker: bool, digests: tuple[str, ...] | None = None, row_count: int = 0
) -> None:
    """Raise ValueError if replacing `path` would lose data that a rerun cannot restore.

    `digests` and `row_count` describe the new result. `digests` is None before it is computed.
    """
    has_content = path.exists() and path.stat().st_size
    if has_content and (conflict := _find_conflict(path, is_tracker, digests, row_count)):
        raise ValueError(f"{conflict}; {OVERWRITE_HINT}")


def _find_conflict(
    path: Path, is_tracker: bool, digests: tuple[str, ...] | None, row_count: int
) -> str | None:
    if not is_saved_file(path):
        return f"{path} is not a saved file, so a save will not replace it"
    try:
        saved = read_archive(path)
    except LoadError as error:
        return str(error.args[0])
    if isinstance(saved, SavedTracker) != is_tracker:
        old_kind, new_kind = ("fit", "tracker") if is_tracker else ("tracker", "fit")
        return f"{path} holds a {old_kind}, so a save will not replace it with a {new_kind}"
    if isinstance(saved, SavedTracker) or digests is None:
        return None
    moments = saved.moments if isinstance(saved, SavedFit) else saved
    if moments.metadata.is_merged and not _includes_inputs(moments, set(digests), row_count):
        return f"{path} holds a merged total that is not among the inputs, so rows would be lost"
    return None


def _includes_inputs(total: SavedMoments, digests: set[str], row_count: int) -> bool:
    """Whether a result with `digests` and `row_count` includes every input of `total`."""
    input_digests = set(total.digests) - set(add_records_digest(total._replace(digests=())).digests)
    if input_digests <= digests:
        return True
    # A log that was appended to has a new file digest, but the same first rows.
    first_row_digests = {digest for digest in input_digests if digest.startswith(FIRST_ROWS_PREFIX)}
    if not first_row_digests or not first_row_digests <= digests:
        return False
    used_count = get_record_section(total.records, "row_count").sum()
    dropped_count = get_record_section(total.records, "dropped_count").sum()
    return bool(row_count >= used_count + dropped_count)


# Version 1 wrapped each object as `{tag: {fields}}`. For each tag, the keys that version 2 renamed.
_VERSION_1_KEYS: dict[str, dict[str, str]] = {
    "SavedFit": {"refined": "refined_ssr", "mixing": "sandwich", "tally": "second_pass_counts"},
    "SavedMoments": {"about": "metadata", "marks": "digests"},
    "Model": {},
    "Description": {
        "noise": "weighting",
        "lookups": "columns",
        "read_as": "read_options",
        "doubts": "warnings",
    },
    "Noise": {},
    "Selection": {},
    "XAxis": {"zone": "time_zone", "is_clock": "is_time_of_day"},
    "Lookups": {"noise": "weights"},
    "Batch": {"missing_keys": "missing_key_count"},
    "Labels": {"along": "x_dim"},
    "Coordinate": {},
    "SavedTracker": {"feed": "sample_format", "snapshot": "state", "command": "command_options"},
    "TrackerOptions": {},
    "Feed": {"noise": "weighting", "even_step": "step"},
    "Snapshot": {
        "clock": "time",
        "reading_scale": "value_scale",
        "memories": "factorizations",
        "rival": "candidate",
        "rows": "window",
    },
    "Rival": {"memories": "factorizations", "confirmed": "confirmed_count"},
    "HeldRows": {"readings": "values"},
    "Memory": {
        "earliest": "first_time",
        "latest": "last_time",
        "freedom": "ssr_divisor",
        "per_dof": "inverse_dof",
        "spreads": "covariances",
    },
}
_VERSION_1_ROOT_TAGS = {"fit": "SavedFit", "moments": "SavedMoments", "tracker": "SavedTracker"}


def _migrate_version_1(header: dict[str, Any]) -> Any:
    """The content of a version 1 header in the form of version 2. Arrays need no conversion."""
    return _migrate_node({_VERSION_1_ROOT_TAGS[header["kind"]]: header["content"]})


def _migrate_node(node: Any) -> Any:
    if not isinstance(node, dict) or len(node) != 1:
        return node
    ((tag, body),) = node.items()
    if tag == "ReadAs":  # its other field, `files`, was always empty
        return body["options"]
    if tag not in _VERSION_1_KEYS:
        return node
    fields = {key: _migrate_node(value) for key, value in body.items()}
    if "memories" in fields:
        fields["memories"] = [_migrate_node(item) for item in fields["memories"]["tuple"]]
    if "coords" in fields:
        pairs = fields["coords"]["dict"]
        fields["coords"] = [{"name": name} | _migrate_node(item) for name, item in pairs]
    return {_VERSION_1_KEYS[tag].get(key, key): value for key, value in fields.items()}
