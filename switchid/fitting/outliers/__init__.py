"""Detection of invalid readings, for every model family.

The contamination model: a signal is its process, except at a few samples where the sensor reports
an unrelated value. Such a reading has two properties. Its error is isolated, which means that the
tail of the other errors does not reach it. And the process does not continue from it.

One isolation test is applied to two errors: before the fit, to the deviation from the neighboring
samples; after it, to the surprise under the fitted model.
"""
