"""The mathematics, as array kernels: no files and no model."""
