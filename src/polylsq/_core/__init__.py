"""The data types, options and utilities that all other packages share."""
