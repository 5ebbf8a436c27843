"""Models that take raw input, such as a table, text or an image, and return answers.

`forms` describes the example and the answer without their values. `serving` is copied into the
package, where it reads a request by that description and runs the user's `preprocess` and
`postprocess`. `path` follows the example the same way in the training process, `fit` does so before
training, and `evidence` compares what `preprocess` makes with what validation gave the model.
"""
