"""Turn report data and score tables into text, tables, plots and files."""
