"""The backend for a Dask DataFrame."""
