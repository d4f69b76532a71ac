"""A real package, or the top-level `tests` that a dependency installs would hide it."""
