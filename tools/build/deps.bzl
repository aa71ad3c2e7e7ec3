"""Exposes the libraries of the conda-forge environments under their Bazel Central Registry labels."""

load("@bazel_tools//tools/build_defs/repo:utils.bzl", "maybe")
load(":abseil.bzl", "ABSEIL")

_HEAD = 'load("@rules_cc//cc:defs.bzl", "cc_library")\npackage(default_visibility = ["//visibility:public"])\n'

def _prefix_impl(ctx):
    # ./bazelw sets it. A project that depends on this one may use any Bazel.
    prefix = ctx.getenv("MOE_PREFIX") or _environment(ctx, "deps")
    for dest, src in ctx.attr.links.items():
        ctx.symlink(prefix + "/" + src, dest)

    # Link each library under its SONAME, so that runfiles hold the name the loader asks for.
    for lib in ctx.path(prefix + "/lib").readdir():
        for stem in ctx.attr.libs:
            if lib.basename.startswith(stem) and lib.basename.endswith(".so"):
                dump = ctx.execute([prefix + "/bin/x86_64-conda-linux-gnu-readelf", "-d", lib]).stdout
                ctx.symlink(lib.realpath, "lib/" + dump.split("soname: [")[1].split("]")[0])
    ctx.file("BUILD.bazel", _HEAD + ctx.attr.build)
    for package, names in ctx.attr.aliases.items():
        ctx.file(package + "/BUILD.bazel", _HEAD + "".join(['alias(name = "%s", actual = "//:all_of_it")\n' % n for n in names]))

_prefix_repository = repository_rule(_prefix_impl, attrs = {
    "aliases": attr.string_list_dict(),
    "build": attr.string(),
    "libs": attr.string_list(),
    "links": attr.string_dict(),
})

def _environment(ctx, name):
    """Returns the prefix of an environment that is created only when a target needs it."""
    ctx.watch(Label("//tools/env:%s.lock" % name))
    created = ctx.execute([Label("//tools/env:ensure.sh"), name], timeout = 3600)
    if created.return_code != 0:
        fail(created.stderr)
    return created.stdout.strip()

# Programs find MPICH, with its plugins and launcher, in the environment itself.
def _mpi_impl(ctx):
    prefix = _environment(ctx, "mpi")
    for header in ["mpi.h", "mpi_proto.h", "mpio.h"]:
        ctx.symlink(prefix + "/include/" + header, "include/" + header)
    ctx.symlink(prefix + "/bin/mpiexec", "mpiexec")
    ctx.file("BUILD.bazel", _HEAD + 'exports_files(["mpiexec"])\n' + _lib(
        "mpi",
        defines = ["MPICH_SKIP_MPICXX", "MOE_MPI_PREFIX='\"%s\"'" % prefix],
        linkopts = [prefix + "/lib/libmpi.so", "-Wl,-rpath," + prefix + "/lib"],
    ))

_mpi_repository = repository_rule(_mpi_impl)

def _nanobind_impl(ctx):
    prefix = _environment(ctx, "python")
    nanobind = prefix + "/lib/python3.12/site-packages/nanobind"
    ctx.symlink(prefix + "/include/python3.12", "python")
    ctx.symlink(nanobind + "/include", "include")
    ctx.symlink(nanobind + "/ext/robin_map/include", "robin_map")
    ctx.symlink(nanobind + "/src", "src")
    ctx.file("BUILD.bazel", _HEAD + """cc_library(
    name = "nanobind",
    srcs = ["src/nb_combined.cpp"],
    hdrs = glob(["include/**", "python/**", "robin_map/**"]),
    textual_hdrs = glob(["src/*"]),
    includes = ["include", "python", "robin_map"],
    defines = ["Py_LIMITED_API=0x030C0000"],
    copts = ["-fvisibility=hidden", "-fno-strict-aliasing"],
    linkstatic = True,
)""")

_nanobind_repository = repository_rule(_nanobind_impl)

def _cli11_impl(ctx):
    ctx.symlink(_environment(ctx, "cli") + "/include/CLI", "include/CLI")
    ctx.file("BUILD.bazel", _HEAD + _lib("cli11"))

_cli11_repository = repository_rule(_cli11_impl)

def _cuda_impl(ctx):
    prefix = _environment(ctx, "cuda")
    toolkit = prefix + "/targets/x86_64-linux"
    ctx.file("nvcc", '#!/bin/sh\nexec "%s/bin/nvcc" "$@"\n' % prefix)
    ctx.symlink(toolkit + "/include", "include")
    ctx.symlink(toolkit + "/lib/libcudart_static.a", "libcudart_static.a")
    ctx.symlink(prefix + "/include", "cutlass")
    ctx.file("BUILD.bazel", _HEAD + """exports_files(["nvcc"])
cc_library(
    name = "runtime",
    srcs = ["libcudart_static.a"],
    hdrs = glob(["include/*.h", "include/*.hpp", "include/crt/*"]),
    includes = ["include"],
    linkopts = ["-ldl", "-lrt", "-pthread"],
)
cc_library(name = "cutlass", hdrs = glob(["cutlass/cut*/**"]), includes = ["cutlass"])
""")

_cuda_repository = repository_rule(_cuda_impl)

def _lib(name, so = None, **kwargs):
    srcs = 'glob(["lib/%s"])' % so if so else "[]"
    extra = "".join([", %s = %r" % kv for kv in kwargs.items()])
    return 'cc_library(name = "%s", srcs = %s, hdrs = glob(["include/**"]), includes = ["include"]%s)\n' % (name, srcs, extra)

# buildifier: disable=unnamed-macro
def moe_prefix_deps():
    """Declares one repository for each third-party library, unless there is one of that name."""
    maybe(
        _prefix_repository,
        name = "abseil-cpp",
        links = {"include/absl": "include/absl"},
        libs = ["libabsl_"],
        build = _lib("all_of_it", "*.so*", linkopts = ["-pthread"]),
        aliases = {package: targets.keys() for package, targets in ABSEIL.items()},
    )
    maybe(
        _prefix_repository,
        name = "highway",
        links = {"include/hwy": "include/hwy"},
        libs = ["libhwy"],
        build = _lib("hwy", "libhwy.so*", defines = ["HWY_SHARED_DEFINE"]) +
                _lib("math", deps = [":hwy"]),
    )
    maybe(
        _prefix_repository,
        name = "googletest",
        links = {"include/gmock": "include/gmock", "include/gtest": "include/gtest"},
        libs = ["libgtest", "libgmock"],
        build = _lib("gtest", "libgtest.so*", deps = [":gmock"]) +
                _lib("gmock", "libgmock.so*") +
                _lib("gtest_main", "libgmock_main.so*", deps = [":gtest"]),
    )
    maybe(
        _prefix_repository,
        name = "google_benchmark",
        links = {"include/benchmark": "include/benchmark"},
        libs = ["libbenchmark"],
        build = _lib("benchmark", "libbenchmark.so*") + _lib("benchmark_main", "libbenchmark_main.so*", deps = [":benchmark"]),
    )
    maybe(_prefix_repository, name = "eigen", links = {"include": "include/eigen3"}, build = _lib("eigen"))
    maybe(
        _prefix_repository,
        name = "jsoncpp",
        links = {"include/json": "include/json"},
        libs = ["libjsoncpp"],
        build = _lib("jsoncpp", "libjsoncpp.so*"),
    )
    maybe(_cli11_repository, name = "cli11")
    maybe(_mpi_repository, name = "mpi")
    maybe(_nanobind_repository, name = "nanobind")
    maybe(_cuda_repository, name = "cuda")
