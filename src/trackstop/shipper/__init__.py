"""Getting journals to MLflow: the client in the training process, and the `worker` process."""
