"""The names that we use and that their libraries do not promise to keep, in one file per library.

A function or class is imported here, and the rest of the package takes it from here. What can only
be used in place is listed in the file's `IN_PLACE`: attributes of objects, values that change, and
methods that we override or wrap. Each key there is the class, function or module that defines, sets
or reads the names. tests/tooling/test_private_names.py looks for them all in the installed version.
"""
