"""`scipy.ndimage` on tensors. The linear filters and the interpolation are differentiated."""

from tapegraph.numpy.namespace import the_rest_of
from tapegraph.scipy.ndimage.linear_filters import convolve as convolve
from tapegraph.scipy.ndimage.linear_filters import convolve1d as convolve1d
from tapegraph.scipy.ndimage.linear_filters import correlate as correlate
from tapegraph.scipy.ndimage.linear_filters import correlate1d as correlate1d
from tapegraph.scipy.ndimage.linear_filters import gaussian_filter as gaussian_filter
from tapegraph.scipy.ndimage.linear_filters import gaussian_filter1d as gaussian_filter1d
from tapegraph.scipy.ndimage.linear_filters import gaussian_gradient_magnitude as gaussian_gradient_magnitude
from tapegraph.scipy.ndimage.linear_filters import gaussian_laplace as gaussian_laplace
from tapegraph.scipy.ndimage.linear_filters import laplace as laplace
from tapegraph.scipy.ndimage.linear_filters import prewitt as prewitt
from tapegraph.scipy.ndimage.linear_filters import sobel as sobel
from tapegraph.scipy.ndimage.linear_filters import uniform_filter as uniform_filter
from tapegraph.scipy.ndimage.linear_filters import uniform_filter1d as uniform_filter1d
from tapegraph.scipy.ndimage.resampling import affine_transform as affine_transform
from tapegraph.scipy.ndimage.resampling import map_coordinates as map_coordinates
from tapegraph.scipy.ndimage.resampling import rotate as rotate
from tapegraph.scipy.ndimage.resampling import shift as shift
from tapegraph.scipy.ndimage.resampling import zoom as zoom
from tapegraph.scipy.ndimage.splines import spline_filter as spline_filter
from tapegraph.scipy.ndimage.splines import spline_filter1d as spline_filter1d

__getattr__ = the_rest_of("scipy.ndimage")
