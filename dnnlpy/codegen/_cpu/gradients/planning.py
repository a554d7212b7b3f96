"""Plans the gradients of a convolution's weights and bias, by choosing among their generators."""

from .... import _sizes as sizes
from ...._problems.problem import WeightGradient
from ..._plan import Plan, Tensors
from ..._schedule import Schedule
from ..._target import Target
from . import channel_sums, direct_gradient, winograd_gradient


def plan(problem: WeightGradient, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    made = _weights(problem, tensors, target)
    if "grad_bias" not in tensors or not tensors["grad_bias"].size:
        return made
    bias = channel_sums.bias_gradient(problem, tensors, target)
    scratch = {**made.scratch}
    for name, size in bias.scratch.items():
        scratch[name] = sizes.maximum(size, scratch.get(name, 0))
    return Plan(made.path, bias.launches + made.launches, scratch)


def _weights(problem: WeightGradient, tensors: Tensors, target: Target) -> Plan:
    if not tensors["dst"].size:
        return Plan(f"{target.path}:weight_gradient", ())
    if problem.algorithm != "winograd" and direct_gradient.matrix_tile(problem, tensors, target):
        return direct_gradient.plan(problem, tensors, target)
    if forms := winograd_gradient.chosen_forms(problem):
        return winograd_gradient.plan(problem, tensors, target, forms)
    if problem.in_channels == problem.out_channels == 1:
        return channel_sums.depthwise_gradient(problem, tensors, target)
    return direct_gradient.plan(problem, tensors, target)
