"""The native Python rules, under the names that Bazel's built-in files load."""

# buildifier: disable=native-py
py_binary = native.py_binary

# buildifier: disable=native-py
py_library = native.py_library

# buildifier: disable=native-py
py_test = native.py_test
