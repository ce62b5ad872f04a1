"""File readers for the command: from paths to one Polars frame with typed columns.

`loading` derives the columns to read from a report call. `dataset` reads a set of files as one
frame, through `fragments` (one per file) and `formats` (one reader per file format).
"""
