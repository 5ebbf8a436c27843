"""Moving a registered model's aliases: promote, roll back, and their history."""
