"""Compiles .cu files with nvcc."""

load("@mezzo_env//:config.bzl", "PREFIX")

_ArchsInfo = provider("The compute capabilities to compile for.", fields = ["archs"])

cuda_archs_flag = rule(
    implementation = lambda ctx: _ArchsInfo(archs = ctx.build_setting_value),
    build_setting = config.string_list(flag = True),
)

def _cuda_objects_impl(ctx):
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    archs = sorted({arch.strip().replace(".", ""): 0 for arch in ctx.attr._archs[_ArchsInfo].archs}, key = int)
    objects = []
    for source in ctx.files.srcs:
        output = ctx.actions.declare_file("%s/%s.pic.o" % (ctx.label.name, source.basename))
        args = ctx.actions.args()
        args.add_all(["-ccbin", PREFIX + "/bin/x86_64-conda-linux-gnu-g++", "-std=c++20", "-O3", "-DNDEBUG"])
        args.add_all(["--expt-relaxed-constexpr", "-Xfatbin=-compress-all", "-Werror=all-warnings", "-Xcompiler=-fPIC,-Wall,-Wextra,-Werror,-Wno-missing-field-initializers"])
        for arch in archs:
            # Instructions that only one architecture has need a target of their own.
            target = arch + "a" if source.basename.endswith("_sm%sa.cu" % arch) else arch
            args.add("-gencode=arch=compute_%s,code=sm_%s" % (target, target))

        # PTX of the newest architecture lets the driver compile for newer GPUs.
        args.add("-gencode=arch=compute_%s,code=compute_%s" % (archs[-1], archs[-1]))
        args.add_all(context.includes, format_each = "-I%s")
        args.add_all([folder for folder in context.system_includes.to_list() if not folder.endswith("/cuda")], format_each = "-isystem=%s")
        args.add_all(context.defines, format_each = "-D%s")
        args.add_all(["-c", source, "-o", output])
        ctx.actions.run(
            executable = PREFIX + "/bin/nvcc",
            arguments = [args],
            inputs = depset([source] + ctx.files.hdrs, transitive = [context.headers]),
            outputs = [output],
            env = {"PATH": PREFIX + "/bin:/usr/bin:/bin"},
            mnemonic = "Nvcc",
            progress_message = "Compiling " + source.short_path,
        )
        objects.append(output)
    return DefaultInfo(files = depset(objects))

cuda_objects = rule(
    implementation = _cuda_objects_impl,
    attrs = {
        "srcs": attr.label_list(allow_files = [".cu"]),
        "hdrs": attr.label_list(allow_files = True),
        "deps": attr.label_list(providers = [CcInfo]),
        "_archs": attr.label(default = "//tools/build:cuda_archs"),
    },
)
