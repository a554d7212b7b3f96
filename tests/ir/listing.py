"""IR as text, to compare with what a test writes out."""

import textwrap


def listing(text):
    return textwrap.dedent(text).strip()
