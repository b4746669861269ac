"""The only package that touches torch's private names. tests/runtime/test_compat.py has a check for each."""
