"""The public functions and classes, which connect input, numerical methods and output."""
