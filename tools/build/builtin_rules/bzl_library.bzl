"""Mezzo documents no Starlark, so this declares nothing."""

def bzl_library(**_kwargs):
    pass
