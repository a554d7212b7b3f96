"""Devices, their memory and their programs. Nothing else imports dpctl or the extension.

These modules load both only when a device is first used, so they can be imported without them.
"""
