"""Reports, plots, tables, exported code and saved files."""
