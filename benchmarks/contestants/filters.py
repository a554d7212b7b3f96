"""Image filters: one call on a NumPy array, which allocates its result."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.contestants import Runner
from benchmarks.filters import ImageFilter


def dnnlpy(work: ImageFilter) -> Runner:
    from dnnlpy import ndimage

    return _through(ndimage, work)


def scipy(work: ImageFilter) -> Runner:
    from scipy import ndimage

    return _through(ndimage, work)


def _through(ndimage: Any, work: ImageFilter) -> Runner:
    image = work.image()
    axes = tuple(range(work.axes))
    if work.kind == "sobel" and image.ndim > work.axes:
        # `sobel` would also smooth across the channels, so these are its weights for one.
        weights = np.outer([1, 2, 1], [-1, 0, 1])
        run = partial(ndimage.correlate, image, weights, np.float32, axes=axes)
    elif work.kind == "sobel":
        run = partial(ndimage.sobel, image, -1, np.float32)
    elif work.kind == "dense":
        run = partial(ndimage.correlate, image, work.weights(), axes=axes)
    else:
        name = "uniform" if work.kind == "box" else work.kind
        run = partial(getattr(ndimage, f"{name}_filter"), image, work.size, axes=axes)
    return Runner(run, np.asarray)


def opencv(work: ImageFilter) -> Runner:
    import cv2

    box = (work.size, work.size)
    taps = 8 * work.size + 1  # SciPy's Gaussian reaches four sigmas
    function, *arguments = {
        "gaussian": (cv2.GaussianBlur, (taps, taps), work.size),
        "sobel": (cv2.Sobel, cv2.CV_32F, 1, 0),
        "box": (cv2.blur, box),
        "dense": (cv2.filter2D, -1, work.weights()),
        "maximum": (cv2.dilate, np.ones(box, np.uint8)),
        "minimum": (cv2.erode, np.ones(box, np.uint8)),
    }[work.kind]
    run = partial(function, work.image(), *arguments, borderType=cv2.BORDER_REFLECT)
    return Runner(run, np.asarray)
