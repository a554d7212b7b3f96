"""What a call asks of the tuning tables."""

import contextlib

from dnnlpy._primitives.dispatch import capture_source
from dnnlpy.tuning._choose import choosing_by


class _Asked(Exception):
    pass


def noted_request(call):
    """The first request that `call()` makes. The call is stopped there, before any build."""
    requests = []

    def note(request):
        requests.append(request)
        raise _Asked

    with contextlib.suppress(_Asked), choosing_by(note):
        call()
    return requests[0]


def request_of(arch, function, *arguments, **keywords):
    with capture_source(arch):
        return noted_request(lambda: function(*arguments, **keywords))
