"""The macros that Mezzo's BUILD files are written in."""

load("@mezzo_env//:config.bzl", "PREFIX", "WITH_CUDA")
load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load(":cuda.bzl", "cuda_objects")
load(":unity.bzl", "unity_source")

_ROOT = Label("//:BUILD.bazel").workspace_root

# x86-64-v3 brings AVX2, FMA and the FP16 conversions that the CPU back end runs on.
_COPTS = ["-std=c++20", "-march=x86-64-v3", "-O3", "-fno-trapping-math", "-fno-math-errno"] + (
    # In another workspace the compiler is not ours, and the embedded sample lies below Mezzo's root.
    ["-w", "-DNDEBUG", "-Wa,-I" + _ROOT] if _ROOT else ["-Wall", "-Wextra", "-Wshadow", "-Werror", "-Wno-missing-field-initializers"]
)

def _own_headers_impl(ctx):
    context = ctx.attr.of[CcInfo].compilation_context
    return CcInfo(compilation_context = cc_common.create_compilation_context(
        headers = depset([file for file in context.headers.to_list() if "/mezzo_env/" not in file.path]),
        includes = context.includes,
    ))

own_headers = rule(
    doc = "A library's headers without those of the libraries that it is built on, which would hide a user's copies.",
    implementation = _own_headers_impl,
    attrs = {"of": attr.label(providers = [CcInfo])},
)

# Tests spend their time in the library; optimising their own code only slows the build.
_UNOPTIMIZED = ["-O0", "-U_FORTIFY_SOURCE"]

def mezzo_library(name, folder = None, deps = [], embeds = [], optimize = True, **kwargs):
    """One folder, with those below it, as a library. Its `*.cu` and `*_cuda.cc` files are built only with CUDA.

    Args:
      name: the target's name.
      folder: the folder, if it is not the package's own.
      deps: other libraries.
      embeds: files that its sources take in.
      optimize: False for tests.
      **kwargs: passed to cc_library.
    """
    prefix = folder + "/**/" if folder else ""
    sources = native.glob([prefix + "*.cc"], exclude = [prefix + "main.cc"] + ([] if WITH_CUDA else [prefix + "*_cuda.cc"]))
    kernels = native.glob([prefix + "*.cu"]) if WITH_CUDA else []
    cc_library(
        name = name + "_headers",
        hdrs = native.glob([prefix + "*.h", prefix + "*.cuh"]),
        include_prefix = "mezzo",
        strip_include_prefix = "/",
        defines = ["MEZZO_WITH_CUDA=%d" % int(WITH_CUDA)],
        deps = deps + (["@mezzo_env//:cuda"] if WITH_CUDA else []),
        visibility = ["//visibility:private"],
    )
    unity_source(name = name + "_sources", srcs = sources)
    cuda_objects(name = name + "_kernels", srcs = kernels, deps = [name + "_headers"])
    cc_library(
        name = name,
        srcs = [name + "_sources"] + ([name + "_kernels"] if kernels else []),
        additional_compiler_inputs = sources + embeds,
        copts = _COPTS + ([] if optimize else _UNOPTIMIZED),
        deps = [name + "_headers"],
        alwayslink = True,
        linkstatic = True,
        **kwargs
    )

def mezzo_binary(name, **kwargs):
    cc_binary(name = name, copts = _COPTS, **kwargs)

def mezzo_test(name, optimize = False, **kwargs):
    cc_test(name = name, copts = _COPTS + ([] if optimize else _UNOPTIMIZED), **kwargs)

def mezzo_proto(name, src, **kwargs):
    """The C++ library of one .proto file.

    Args:
      name: the target's name.
      src: the .proto file.
      **kwargs: passed to cc_library.
    """
    stem = src.removesuffix(".proto")
    native.genrule(
        name = name + "_sources",
        srcs = [src],
        outs = [stem + ".pb.h", stem + ".pb.cc"],
        cmd = "'{0}/bin/protoc' --proto_path={1} --cpp_out=$(GENDIR)/{1} $<".format(PREFIX, _ROOT or "."),
    )
    cc_library(
        name = name,
        srcs = [stem + ".pb.cc"],
        hdrs = [stem + ".pb.h"],
        copts = _COPTS if _ROOT else [],
        include_prefix = "mezzo",
        strip_include_prefix = "/",
        deps = ["@mezzo_env//:protobuf"],
        **kwargs
    )
