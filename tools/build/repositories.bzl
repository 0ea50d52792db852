"""Declares Mezzo's conda environment as the repository @mezzo_env. $MEZZO_ENV names one that exists."""

# name: (entries of include/ that it owns, linker flags)
_LIBRARIES = {
    "cli11": (["CLI"], []),
    "dlpack": (["dlpack"], []),
    # These are opened at first use: together they would load thirty more libraries at every start.
    "download": (["curl", "archive.h", "archive_entry.h", "openssl"], []),
    "eigen": (["eigen3/Eigen", "eigen3/unsupported"], []),
    "exif": (["libexif"], ["-lexif"]),
    "fmt": (["fmt"], ["-lfmt"]),
    "gtest": (["gtest", "gmock"], ["-lgtest_main", "-lgmock", "-lgtest"]),
    "jpeg": (["jpeglib.h", "jconfig.h", "jmorecfg.h", "jerror.h"], ["-ljpeg"]),
    "json": (["nlohmann"], []),
    "lcms": (["lcms2.h"], ["-llcms2"]),
    "mpi": (["mpi.h", "mpi_portable_platform.h"], []),
    # Likewise opened at first use.
    "other_formats": (["SDL3", "gif_lib.h", "libheif", "tiff.h", "tiffconf.h", "tiffio.h", "tiffvers.h", "webp"], []),
    "png": (["libpng16/png.h", "libpng16/pngconf.h", "libpng16/pnglibconf.h"], ["-lpng16"]),
    # Linked in and hidden, because a host may have another version, whose symbols have the same names.
    "protobuf": (["google", "absl", "utf8_range.h", "utf8_validity.h"], ["-l:libprotobuf.a", "-l:libutf8_validity.a", "-lz"]),
    "turbojpeg": (["turbojpeg.h"], ["-lturbojpeg"]),
    "utf8proc": (["utf8proc.h"], ["-lutf8proc"]),
    "zlib": (["zlib.h", "zconf.h"], ["-lz"]),
}

_LIBRARY = """
cc_library(
    name = "{name}",
    hdrs = glob(["{folder}/**"], allow_empty = True),
    includes = ["{folder}"],
    linkopts = {linkopts},
    visibility = ["//visibility:public"],
)
"""

# On Python's stable ABI, so that one wheel serves 3.12 and all later versions.
_NANOBIND = """
cc_library(
    name = "nanobind",
    srcs = ["nanobind/src/nb_combined.cpp"],
    textual_hdrs = glob(["nanobind/**"]),
    includes = ["nanobind/include", "nanobind/python", "nanobind/robin_map"],
    copts = ["-fno-strict-aliasing"],
    defines = ["Py_LIMITED_API=0x030C0000"],
    visibility = ["//visibility:public"],
)
"""

def _library(ctx, name, headers, linkopts, folder = None):
    for header in headers:
        ctx.symlink(header, "%s/%s" % (folder or name, header.basename))
    return _LIBRARY.format(name = name, folder = folder or name, linkopts = linkopts)

def _create_environment(ctx):
    choice = [] if not ctx.attr.cuda else ["CUDA=" + ctx.attr.cuda]
    made = ctx.execute(["make", "--silent", "--no-print-directory", "-C", ctx.path(ctx.attr._makefile).dirname, "where"] + choice, timeout = 3600)
    if made.return_code != 0:
        fail("Mezzo's libraries could not be installed:\n" + made.stderr)
    return made.stdout.strip()

def _environment_impl(ctx):
    prefix = ctx.os.environ.get("MEZZO_ENV") or _create_environment(ctx)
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
    wheels = lib.get_child("python3.12/site-packages")

    # Its headers expect to lie in a folder named include.
    build += _library(ctx, "cudnn_frontend", wheels.get_child("include").readdir() if with_cuda else [], [], "cudnn_frontend/include")

    nanobind = wheels.get_child("nanobind")
    for folder, target in {
        "include": nanobind.get_child("include"),
        "python": root.get_child("include/python3.12"),
        "robin_map": nanobind.get_child("ext/robin_map/include"),
        "src": nanobind.get_child("src"),
    }.items():
        ctx.symlink(target, "nanobind/" + folder)
    build += _NANOBIND

    if with_cuda:
        toolkit = root.get_child("targets/x86_64-linux")
        headers = [file for file in toolkit.get_child("include").readdir() if file.basename != "cccl"]
        headers += [file for file in root.get_child("include").readdir() if file.basename.startswith("cudnn")]
        headers += [file for file in wheels.get_child("nvidia/cu13/include").readdir() if not toolkit.get_child("include/" + file.basename).exists]
        headers.append(root.get_child("include/nccl.h"))
        build += _library(ctx, "cuda", headers, search + ["-L%s/lib" % toolkit, "-lcudart_static", "-ldl", "-lrt", "-pthread"])

    ctx.file("BUILD.bazel", build)
    ctx.file("config.bzl", "PREFIX = %r\nWITH_CUDA = %r\n" % (prefix, with_cuda))

_environment = repository_rule(
    implementation = _environment_impl,
    attrs = {"cuda": attr.string(), "_makefile": attr.label(default = "//:Makefile")},
    environ = ["MEZZO_ENV"],
    local = True,
)

def _builtin_rules_impl(ctx):
    for entry in ctx.path(ctx.attr._makefile).dirname.get_child("tools/build/builtin_rules").readdir():
        ctx.symlink(entry, entry.basename)

_builtin_rules = repository_rule(
    implementation = _builtin_rules_impl,
    attrs = {"_makefile": attr.label(default = "//:Makefile")},
    local = True,
)

# buildifier: disable=unnamed-macro
def mezzo_repositories(cuda = None, offline = False):
    """Declares what Mezzo is built with.

    Args:
      cuda: whether to build for GPUs; by default, if there is an NVIDIA driver.
      offline: stand in for the rule sets that Bazel would download, with its built-in rules.
    """
    _environment(name = "mezzo_env", cuda = "" if cuda == None else str(int(cuda)))
    for name in ["rules_cc", "bazel_skylib", "rules_python"] if offline else []:
        _builtin_rules(name = name)
