"""Declares the conda environment in $MEZZO_ENV as the repository @mezzo_env."""

# name: (entries of include/ that it owns, linker flags)
_LIBRARIES = {
    "cli11": (["CLI"], []),
    # These are opened at first use: together they would load thirty more libraries at every start.
    "download": (["curl", "archive.h", "archive_entry.h", "openssl"], []),
    "eigen": (["eigen3/Eigen"], []),
    "exif": (["libexif"], ["-lexif"]),
    "fmt": (["fmt"], ["-lfmt"]),
    "gtest": (["gtest", "gmock"], ["-lgtest_main", "-lgmock", "-lgtest"]),
    "jpeg": (["jpeglib.h", "jconfig.h", "jmorecfg.h", "jerror.h"], ["-ljpeg"]),
    "json": (["nlohmann"], []),
    "lcms": (["lcms2.h"], ["-llcms2"]),
    "png": (["libpng16/png.h", "libpng16/pngconf.h", "libpng16/pnglibconf.h"], ["-lpng16"]),
    "protobuf": (["google", "absl", "utf8_range.h", "utf8_validity.h"], ["-lprotobuf"]),
    "turbojpeg": (["turbojpeg.h"], ["-lturbojpeg"]),
    "utf8proc": (["utf8proc.h"], ["-lutf8proc"]),
    "zlib": (["zlib.h", "zconf.h"], ["-lz"]),
}

_LIBRARY = """
cc_library(
    name = "{name}",
    hdrs = glob(["{name}/**"]),
    includes = ["{name}"],
    linkopts = {linkopts},
    visibility = ["//visibility:public"],
)
"""

def _library(ctx, name, headers, linkopts):
    for header in headers:
        ctx.symlink(header, name + "/" + header.basename)
    return _LIBRARY.format(name = name, linkopts = linkopts)

def _environment_impl(ctx):
    prefix = ctx.os.environ.get("MEZZO_ENV")
    if not prefix:
        fail("MEZZO_ENV is not set. Build through make, or run `make bazel ARGS=...`.")
    root = ctx.path(prefix)
    lib = root.get_child("lib")
    search = ["-L%s" % lib, "-Wl,--enable-new-dtags,--as-needed,-rpath,%s" % lib]

    # Generated protobuf code calls into Abseil, which is split over some ninety libraries.
    abseil = sorted([
        "-l" + file.basename.removeprefix("lib").removesuffix(".so")
        for file in lib.readdir()
        if file.basename.startswith("libabsl_") and file.basename.endswith(".so")
    ])

    build = ""
    for name, (headers, flags) in _LIBRARIES.items():
        paths = [root.get_child("include/" + header) for header in headers]
        build += _library(ctx, name, paths, search + flags + (abseil if name == "protobuf" else []))

    with_cuda = root.get_child("bin/nvcc").exists
    if with_cuda:
        toolkit = root.get_child("targets/x86_64-linux")
        headers = [file for file in toolkit.get_child("include").readdir() if file.basename != "cccl"]
        headers += [file for file in root.get_child("include").readdir() if file.basename.startswith("cudnn")]
        build += _library(ctx, "cuda", headers, search + ["-L%s/lib" % toolkit, "-lcudart_static", "-ldl", "-lrt"])

    ctx.file("BUILD.bazel", build)
    ctx.file("config.bzl", "PREFIX = %r\nWITH_CUDA = %r\n" % (prefix, with_cuda))

_environment = repository_rule(implementation = _environment_impl, environ = ["MEZZO_ENV"], local = True)

# buildifier: disable=unnamed-macro
def mezzo_repositories():
    _environment(name = "mezzo_env")
    for name in ["rules_cc", "bazel_skylib", "rules_python"]:
        native.local_repository(name = name, path = "tools/build/builtin_rules")
