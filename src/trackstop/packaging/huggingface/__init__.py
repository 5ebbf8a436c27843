"""The ``transformers`` format: a Transformers or PEFT model with its processor, in MLflow's flavor.

It is no `Format`, since it needs neither a copy of the model nor its sizes: `writing` stores the
weights as they are, and `verification` holds what is loaded back to them and to the witness. Start
at `package`. `fit` says which models it can hold. `pretrained`, `tasks` and `entry` are copied into
the package, to load and to serve it.
"""
