"""Local regression: polynomial fits over moving windows."""
