"""Whole runs of any agent. The `train` extra's packages are imported only once they are needed."""

from policysample.agents._runs._errors import RunError
from policysample.agents._runs._load import TrainedPolicy, evaluate, load, watch
from policysample.agents._runs._settings import find
from policysample.agents._runs._train import Run, train

__all__ = ["Run", "RunError", "TrainedPolicy", "evaluate", "find", "load", "train", "watch"]
