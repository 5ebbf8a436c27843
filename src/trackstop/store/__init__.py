"""An MLflow store: connecting to it, its names and URIs, its errors, and masking secrets."""
