"""Reads and writes the members of a saved file, without importing the package."""

import json
import zipfile


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return json.loads(members.pop("polylsq.json")), members


def write_members(path, header, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in {"polylsq.json": json.dumps(header), **members}.items():
            archive.writestr(name, data)


def iterate_entries(node):
    """Yield (container, key) for every value in a JSON tree."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iterate_entries(node[key])
