"""State-space realization of an ARX model.

The model y[t] = sum_{i=1..n} A_i y[t-i] + sum_{i=0..n} B_i u[t-i] has the block observer form

    x_i[t+1] = A_i y[t] + B_i u[t] + x_{i+1}[t],    y[t] = x_1[t] + B_0 u[t],

with x_{n+1} = 0.
"""

import numpy as np

from switchid.core.types import Array


def build_observer_form(lag_coefficients: Array) -> tuple[Array, Array, Array, Array]:
    """Build the block observer form of one ARX mode.

    Parameters
    ----------
    lag_coefficients : (lags + 1, outputs, outputs + inputs)
        The matrices [A_i, B_i] for i = 0, 1, ..., with A_0 = 0. Trailing zero matrices add no
        states.

    Returns
    -------
    A, B, C, D
        With n * outputs states, where n is the largest lag with a nonzero coefficient.
    """
    _, output_count, signal_count = lag_coefficients.shape
    order = int(np.flatnonzero(lag_coefficients.any((1, 2))).max(initial=0))
    state_count = order * output_count
    stacked = lag_coefficients[1 : order + 1].reshape(state_count, signal_count)
    output_gain, input_gain = stacked[:, :output_count], stacked[:, output_count:]
    C, D = np.eye(output_count, state_count), lag_coefficients[0, :, output_count:]
    A = output_gain @ C + np.eye(state_count, k=output_count)
    return A, input_gain + output_gain @ D, C, D
