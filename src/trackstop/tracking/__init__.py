"""The MLflow side: delivery, the registry, comparison and the UI. Nothing here needs torch."""
