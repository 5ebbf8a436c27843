"""Turning a model and a checkpoint into a verified package that loads without the source.

Start at `package.package_model`, which needs no run. It copies the model (`replica`), and in
`probing` holds the copy to the `witness` (`replay`), settles the call to serve (`served_call`) and
finds the sizes that may vary (`sizes`). Each of `formats` in turn then writes and verifies the
package. `raw` adds the user's steps from raw input, and `huggingface` is the way of a model with a
processor. `recording` is apart from all that: it takes the witness while a run trains.
"""
