"""The user's model as it comes: wrapped, sharded, spread over ranks, and being called."""
