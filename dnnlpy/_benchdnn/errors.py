"""The two ways in which a problem's text is refused."""


class InputError(ValueError):
    """Malformed input. The message starts with the file and line, where there are any."""


class Unsupported(Exception):
    """A valid problem outside dnnlpy's scope. The message is the reason."""
