"""Regularizers that need no change to the training loop."""

from trackstop.optim.regularizers.dropout import Dropout
from trackstop.optim.regularizers.max_norm import MaxNorm
from trackstop.optim.regularizers.penalties import L1, L2, ElasticNet
from trackstop.optim.regularizers.regularization import Regularization

Regularizer = L1 | L2 | ElasticNet | MaxNorm | Dropout
"""One item of `regularize=`."""

__all__ = ["L1", "L2", "Dropout", "ElasticNet", "MaxNorm", "Regularization", "Regularizer"]
