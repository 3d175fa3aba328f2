"""Window operations in float64 NumPy. `sides` is ((top, bottom), (left, right))."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def windows(x, kernel, stride, sides, dilation, fill=0):
    """Return every window of `x`, as an array of shape (N, C, OH, OW, KH, KW)."""
    padded = np.pad(x, ((0, 0), (0, 0), *sides), constant_values=fill)
    extent = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    view = sliding_window_view(padded, extent, (2, 3))
    return view[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def positions(shape):
    return np.arange(np.prod(shape)).reshape(shape)


def scatter(shape, where, values):
    """Sum the values into an array at their flat positions, dropping those at -1."""
    sums = np.bincount(where.ravel() + 1, values.ravel(), np.prod(shape) + 1)
    return sums[1:].reshape(shape)


def conv(x, weight, bias, stride, sides, dilation, groups):
    """Return the output, and a function from its gradient to those of x, weight and bias."""
    settings = weight.shape[2:], stride, sides, dilation
    seen = windows(x.astype(float), *settings)
    n, _, height, width = seen.shape[:4]
    # One matrix product for each sample and group: (outputs, taps) @ (taps, positions).
    columns = seen.transpose(0, 1, 4, 5, 2, 3).reshape(n, groups, weight[0].size, height * width)
    filters = weight.astype(float).reshape(groups, -1, weight[0].size)
    y = (filters @ columns).reshape(n, len(weight), height, width)

    def backward(dy):
        grouped = dy.astype(float).reshape(n, groups, -1, height * width)
        spread = filters.swapaxes(1, 2) @ grouped
        where = windows(positions(x.shape), *settings, fill=-1).transpose(0, 1, 4, 5, 2, 3)
        dx = scatter(x.shape, where, spread)
        dw = (grouped @ columns.swapaxes(2, 3)).sum(0).reshape(weight.shape)
        return dx, dw, dy.astype(float).sum((0, 2, 3))

    return y + (0 if bias is None else bias[:, None, None]), backward


def max_pool(x, kernel, stride, sides, dilation):
    """Return the output, the indices, and a function from the output's gradient to that of x."""
    settings = kernel, stride, sides, dilation
    seen = windows(x.astype(float), *settings, fill=-np.inf)
    seen = seen.reshape(*seen.shape[:4], -1)
    where = windows(positions(x.shape), *settings, fill=-1).reshape(seen.shape)
    y = seen.max(-1)
    wins = ((seen == y[..., None]) | np.isnan(seen)) & (where >= 0)
    winner = np.where(
        wins.any(-1), np.take_along_axis(where, wins.argmax(-1)[..., None], -1)[..., 0], -1
    )
    indices = np.where(winner < 0, -1, winner % (x.shape[2] * x.shape[3]))
    return y, indices, lambda dy: scatter(x.shape, winner, dy.astype(float))
