"""Whole runs, with their folders. The `train` extra's packages are imported only once needed."""

from policysample.agents._runs._errors import RunError
from policysample.agents._runs._evaluate import evaluate, watch
from policysample.agents._runs._load import load
from policysample.agents._runs._train import Run, train
from policysample.agents._runs._trained import TrainedPolicy

__all__ = ["Run", "RunError", "TrainedPolicy", "evaluate", "load", "train", "watch"]
