"""Named questions over a cube, the `.syco` accessor and the result cache."""
