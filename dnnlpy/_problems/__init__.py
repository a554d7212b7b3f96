"""What is to be computed: validated, frozen descriptors that know nothing of devices.

An operation holds a call's options. Given the geometry of the call's arrays, it describes a
problem and a view of each array. The reference and the generators both work from those.
"""
