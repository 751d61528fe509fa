"""Text and HTML reports."""
