"""Turning a model and a checkpoint into a verified package that loads without the source.

Start at `package.package_model`, which needs no run. It copies the model (`replica`), holds the
copy to the `witness` (`replay`), settles the call to serve (`served_call`), finds the sizes that
may vary (`sizes`), and has each of `formats` in turn write and verify the package. `recording` is
apart from all that: it takes the witness while a run trains.
"""
