"""Compiles a folder's sources as one, because most of each one's time goes to the headers that they share."""

def _unity_source_impl(ctx):
    output = ctx.actions.declare_file(ctx.label.name + ".cc")
    labels = [source.label for source in ctx.attr.srcs]
    ctx.actions.write(output, "".join(['#include "%s/%s"\n' % (label.package, label.name) for label in labels]))
    return DefaultInfo(files = depset([output]))

unity_source = rule(
    implementation = _unity_source_impl,
    attrs = {"srcs": attr.label_list(allow_files = [".cc"])},
)
