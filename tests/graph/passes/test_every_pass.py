"""Every pass gives what the reference gives with none, on each kind of operation that it takes."""

import ast
import inspect
import operator
import sys

import fold_cases  # noqa: F401
import fusion_cases  # noqa: F401
import head_cases  # noqa: F401
import memory_cases  # noqa: F401
import numpy as np
import packed_cases  # noqa: F401
import pattern_cases  # noqa: F401
import precision_cases  # noqa: F401
import pytest
import quantised_cases  # noqa: F401
from pass_cases import KINDS, cases_of
from pass_checks import check, pass_names

from dnnlpy._graph import in_place, layout, pipeline
from dnnlpy._graph.views import Transpose, View
from dnnlpy._problems.append import Append
from dnnlpy._problems.concat import Concat
from dnnlpy._problems.quantized import TakeColumns
from dnnlpy._problems.scatter import Scatter

# The operations that a pass names only in order to leave them alone.
AVOIDED = {"merge_siblings": {Concat}, "fuse_chains": {Concat}}
AVOIDED["narrow_to_bfloat16"] = {Scatter, Append}
AVOIDED["keep_weights_packed"] = {TakeColumns, Transpose}  # these make a constant
AVOIDED["lay_out"] = {Append}  # its past is copied, unless that is a stream's cache


def named_operations(pass_name):
    """The classes of operations and views that the pass's module mentions."""
    (function,) = {vars(m)[pass_name] for m in (pipeline, layout, in_place) if pass_name in vars(m)}
    module = sys.modules[function.__module__]
    found = set()
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Name | ast.Attribute):
            try:
                found_here = operator.attrgetter(ast.unparse(node))(module)
            except AttributeError:  # a local variable
                continue
            if inspect.isclass(found_here) and _is_operation(found_here):
                found.add(found_here)
    return found


def _is_operation(kind):
    return kind is not View and (issubclass(kind, View) or hasattr(kind, "describe"))


@pytest.mark.parametrize("pass_name", pass_names())
def test_against_the_reference(pass_name):
    kinds, outcomes = set(), set()
    for name, case in cases_of(pass_name):
        try:
            with np.errstate(all="ignore"):
                kinds |= check(pass_name, case)
        except Exception as error:
            raise AssertionError(f"{pass_name} fails on {name}") from error
        outcomes.add(case.fires)
    assert outcomes == {True, False}, "a pass needs cases that fire it, and near misses"
    wanted = KINDS[pass_name] | (named_operations(pass_name) - AVOIDED.get(pass_name, set()))
    assert wanted - kinds == set(), "the pass never fired on these kinds"


def test_no_cases_are_left_for_a_pass_that_is_gone():
    assert KINDS.keys() == set(pass_names())
