"""Devices, their memory, kernels and programs. Nothing else imports dpctl or the extension.

These modules load both only when a device is first used, so they can be imported without them.
"""

import pkgutil

# Run from a checkout, this folder shadows the installed one, which alone has the extension.
__path__ = pkgutil.extend_path(__path__, __name__)
