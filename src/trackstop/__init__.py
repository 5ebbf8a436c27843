"""Early stopping for your PyTorch loop, with the best model registered in MLflow.

The names in ``__init__.pyi`` are imported on first use, so ``import trackstop`` loads neither
torch nor mlflow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
