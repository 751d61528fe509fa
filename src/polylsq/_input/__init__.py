"""Converts arrays, frames, files and Dask collections to a `Dataset`."""
