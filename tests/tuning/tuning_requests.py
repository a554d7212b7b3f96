"""What a call asks of the tuning tables, found with no device."""

import contextlib

from dnnlpy._primitives.dispatch import capture_source
from dnnlpy.tuning._choose import choosing_by


class _Asked(Exception):
    pass


def request_of(arch, function, *arguments, **keywords):
    requests = []

    def note(request):
        requests.append(request)
        raise _Asked

    with contextlib.suppress(_Asked), capture_source(arch), choosing_by(note):
        function(*arguments, **keywords)
    return requests[0]
