"""Whole runs of any agent. The `train` extra's packages are imported only once they are needed."""
