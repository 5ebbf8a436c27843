"""Saving the best weights and the resume state, and putting them back."""
