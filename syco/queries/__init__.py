"""Named questions over a cube, and the `.syco` accessor."""
