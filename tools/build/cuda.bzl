"""Compiles CUDA C++ with the pinned nvcc, and Bazel's C++ compiler for the host's part."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load("@rules_cc//cc:defs.bzl", "cc_library")
load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")

# Machine code for Ampere, which Ada runs too, and PTX that the driver compiles for later GPUs.
AMPERE = "arch=compute_80,code=[sm_80,compute_80]"
HOPPER = "arch=compute_90a,code=sm_90a"

_OPTIONS = [
    "-x=cu",
    "-std=c++20",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "--extended-lambda",
    "-Xcompiler=-fPIC",
    # Among them is a call of a host function from a kernel, which nvcc would compile to nothing.
    "-Werror=all-warnings",
    # A conversion to its own type, although a requires clause rules it out.
    "-diag-suppress=554",
]

def _objects_impl(ctx):
    toolchain = find_cpp_toolchain(ctx)
    cc = cc_common.merge_cc_infos(cc_infos = [dep[CcInfo] for dep in ctx.attr.deps]).compilation_context
    objects = []
    for source in ctx.files.srcs:
        output = ctx.actions.declare_file("_objs/%s/%s.pic.o" % (ctx.label.name, source.basename))
        args = ctx.actions.args()
        args.add("-ccbin", toolchain.compiler_executable)
        args.add_all(_OPTIONS + ctx.attr.copts)
        args.add_all(ctx.attr.architectures, format_each = "-gencode=%s")
        args.add_all(cc.defines, format_each = "-D%s")
        args.add_all(depset(transitive = [cc.includes, cc.quote_includes]), format_each = "-I%s")
        args.add_all(cc.system_includes, before_each = "-isystem")
        args.add_all(["-c", source, "-o", output])
        ctx.actions.run(
            executable = ctx.file._nvcc,
            arguments = [args],
            inputs = depset([source], transitive = [cc.headers, toolchain.all_files]),
            outputs = [output],
            mnemonic = "Nvcc",
            use_default_shell_env = True,
        )
        objects.append(output)
    return [DefaultInfo(files = depset(objects))]

_objects = rule(
    _objects_impl,
    attrs = {
        "architectures": attr.string_list(),
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "srcs": attr.label_list(allow_files = True),
        "_nvcc": attr.label(default = "@cuda//:nvcc", allow_single_file = True),
    },
    toolchains = use_cpp_toolchain(),
)

def cuda_library(name, srcs, deps, architectures = [AMPERE, HOPPER], may_spill = False, **kwargs):
    """A library of CUDA sources. Wildcards leave it out, so that only those who ask need a toolkit.

    Args:
      name: The library.
      srcs: Sources, without headers.
      deps: C++ libraries, which hold the headers.
      architectures: Arguments of nvcc's -gencode.
      may_spill: Otherwise a kernel that spills registers, or has any local memory, fails the build.
      **kwargs: As for cc_library.
    """
    deps = deps + [Label("@cuda//:runtime")]
    _objects(
        name = name + "_objects",
        srcs = srcs,
        architectures = architectures,
        copts = [] if may_spill else ["-Xptxas=--warn-on-spills,--warn-on-local-memory-usage"],
        tags = ["manual"],
        deps = deps,
    )
    cc_library(name = name, srcs = [name + "_objects"], linkstatic = True, tags = ["manual"], deps = deps, **kwargs)
