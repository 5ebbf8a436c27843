"""Starting a shipper process and waiting for it. Nothing here imports MLflow."""
