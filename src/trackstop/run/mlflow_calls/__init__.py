"""Making a script's own calls, such as `mlflow.log_figure`, land in the tracked run."""
