"""`scipy.integrate`, on tensors."""

from tapegraph.numpy.namespace import the_rest_of
from tapegraph.scipy.integrate.of_equations import odeint as odeint
from tapegraph.scipy.integrate.of_equations import solve_ivp as solve_ivp
from tapegraph.scipy.integrate.of_functions import fixed_quad as fixed_quad
from tapegraph.scipy.integrate.of_functions import quad as quad
from tapegraph.scipy.integrate.of_samples import cumulative_simpson as cumulative_simpson
from tapegraph.scipy.integrate.of_samples import cumulative_trapezoid as cumulative_trapezoid
from tapegraph.scipy.integrate.of_samples import romb as romb
from tapegraph.scipy.integrate.of_samples import simpson as simpson
from tapegraph.scipy.integrate.of_samples import trapezoid as trapezoid

__getattr__ = the_rest_of("scipy.integrate")
