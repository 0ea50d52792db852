"""Compiles .cu files with nvcc, several as one, because each would spend some seconds on the same headers."""

load("@mezzo_env//:config.bzl", "PREFIX")

_ArchsInfo = provider("The compute capabilities to compile for.", fields = ["archs"])

cuda_archs_flag = rule(
    implementation = lambda ctx: _ArchsInfo(archs = ctx.build_setting_value),
    build_setting = config.string_list(flag = True),
)

def _compile_as_one(ctx, context, name, sources, codes):
    unit = ctx.actions.declare_file("%s/%s.cu" % (ctx.label.name, name))
    ctx.actions.write(unit, "".join(['#include "%s"\n' % source.path for source in sources]))
    output = ctx.actions.declare_file("%s/%s.pic.o" % (ctx.label.name, name))
    args = ctx.actions.args()
    args.add_all(["-ccbin", PREFIX + "/bin/x86_64-conda-linux-gnu-g++", "-std=c++20", "-O3", "-DNDEBUG", "-I."])
    args.add_all(["--expt-relaxed-constexpr", "-Xfatbin=-compress-all", "-Werror=all-warnings", "-Xcompiler=-fPIC,-Wall,-Wextra,-Werror,-Wno-missing-field-initializers"])
    args.add_all(["-gencode=arch=compute_%s,code=%s" % (code.partition("_")[2], code) for code in codes])
    args.add_all(context.includes, format_each = "-I%s")
    args.add_all([folder for folder in context.system_includes.to_list() if not folder.endswith("/cuda")], format_each = "-isystem=%s")
    args.add_all(context.defines, format_each = "-D%s")
    args.add_all(["-c", unit, "-o", output])
    ctx.actions.run(
        executable = PREFIX + "/bin/nvcc",
        arguments = [args],
        inputs = depset([unit] + sources + ctx.files.hdrs, transitive = [context.headers]),
        outputs = [output],
        env = {"PATH": PREFIX + "/bin:/usr/bin:/bin"},
        mnemonic = "Nvcc",
        progress_message = "Compiling the kernels in " + sources[0].dirname,
    )
    return output

def _cuda_objects_impl(ctx):
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    archs = sorted({arch.strip().replace(".", ""): 0 for arch in ctx.attr._archs[_ArchsInfo].archs}, key = int)
    general = [source for source in ctx.files.srcs if not source.basename.endswith("_sm90a.cu")]
    special = [source for source in ctx.files.srcs if source not in general]

    # PTX of the newest architecture lets the driver compile for newer GPUs.
    ptx = ["compute_" + archs[-1]]
    units = [
        (ctx.label.name, general, ["sm_" + arch for arch in archs] + ptx),
        # These kernels are chosen on 9.0 alone, and are empty for any other target.
        (ctx.label.name + "_sm90a", special, ["sm_90a"] if "90" in archs else ptx),
    ]
    return DefaultInfo(files = depset([_compile_as_one(ctx, context, *unit) for unit in units if unit[1]]))

cuda_objects = rule(
    implementation = _cuda_objects_impl,
    attrs = {
        "srcs": attr.label_list(allow_files = [".cu"]),
        "hdrs": attr.label_list(allow_files = True),
        "deps": attr.label_list(providers = [CcInfo]),
        "_archs": attr.label(default = "//tools/build:cuda_archs"),
    },
)
