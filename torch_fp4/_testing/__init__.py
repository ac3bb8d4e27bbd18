"""The definition of correct, and seeded problems to hold the kernels to it.

Plain torch on any device. The tests, `check` and `bench` all judge results with this package, so
it shares no code with what they judge.
"""
