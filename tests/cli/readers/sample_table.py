"""One small table, which the reader tests write in many forms."""

import numpy as np
import pandas as pd

CLEAN = "time,pump,level\n0,0.5,1200.25\n1,-1.5,980.5\n2,2.25,1013.125\n3,0.125,7\n"
# The expected values of the columns level and pump.
VALUES = np.array([[1200.25, 0.5], [980.5, -1.5], [1013.125, 2.25], [7, 0.125]])
FRAME = pd.DataFrame({"time": range(4), "pump": VALUES[:, 1], "level": VALUES[:, 0]})
BY_NAME = ("LEVEL", "pump")
BY_NUMBER = ("3", "2")
