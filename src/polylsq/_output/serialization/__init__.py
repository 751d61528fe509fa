"""The saved file: its container, its schemas and the encoding of values (docs/file-format.md)."""
