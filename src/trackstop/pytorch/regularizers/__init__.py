"""Regularizers that need no change to the training loop."""

from trackstop.pytorch.regularizers.dropout import Dropout
from trackstop.pytorch.regularizers.max_norm import MaxNorm
from trackstop.pytorch.regularizers.penalties import L1, L2, ElasticNet
from trackstop.pytorch.regularizers.regularization import Regularization

__all__ = ["L1", "L2", "Dropout", "ElasticNet", "MaxNorm", "Regularization"]
