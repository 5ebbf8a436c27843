"""Early stopping for your PyTorch loop, with the best model registered in MLflow.

Names are imported on first use, so ``import trackstop`` loads neither torch nor mlflow.
"""

from importlib import import_module

TYPE_CHECKING = False  # Spares the import of `typing`; type checkers take the name as true.

_EXPORTS = {
    "controllers.decay": ["ExponentialDecay", "LinearWarmup", "PlateauDecay", "Schedule"],
    "controllers.protocol": ["Observation", "StopRule"],
    "controllers.prune": ["Prune"],
    "controllers.referee": ["Decision"],
    "controllers.replay": ["replay"],
    "controllers.stopping": ["AllOf", "EarlyStopping", "Threshold", "TimeLimit"],
    "controllers.trend": ["TrendStopping"],
    "errors": ["TrackstopError"],
    "pytorch.ranks": ["Weighted"],
    "pytorch.regularizers": ["L1", "L2", "Dropout", "ElasticNet", "MaxNorm"],
    "register": ["Register"],
    "result": ["Result"],
    "run": ["Run"],
    "tracked": ["track"],
    "shipping.sync": ["sync"],
    "tracking.compare": ["compare"],
    "tracking.promote": ["promote", "rollback"],
    "loading": ["load_weights"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted([*_HOMES, "events"])

    def __getattr__(name):
        if name in ("classic", "events"):
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return __all__
