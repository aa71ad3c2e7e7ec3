"""Exposes the libraries of the prefix $MOE_PREFIX under their Bazel Central Registry labels."""

load(":abseil.bzl", "ABSEIL")

_HEAD = 'load("@rules_cc//cc:defs.bzl", "cc_library")\npackage(default_visibility = ["//visibility:public"])\n'

def _prefix_impl(ctx):
    prefix = ctx.getenv("MOE_PREFIX")
    if not prefix:
        fail("MOE_PREFIX is not set: run ./bazelw instead of bazel")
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

# Python has an environment of its own, which is created only when //python is built.
def _nanobind_impl(ctx):
    ctx.watch(Label("//tools/env:python.lock"))
    created = ctx.execute([Label("//tools/env:ensure.sh"), "python"])
    if created.return_code != 0:
        fail(created.stderr)
    prefix = created.stdout.strip()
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

def _lib(name, so = None, **kwargs):
    srcs = 'glob(["lib/%s"])' % so if so else "[]"
    extra = "".join([", %s = %r" % kv for kv in kwargs.items()])
    return 'cc_library(name = "%s", srcs = %s, hdrs = glob(["include/**"]), includes = ["include"]%s)\n' % (name, srcs, extra)

# buildifier: disable=unnamed-macro
def moe_prefix_deps():
    """Declares one repository for each third-party library."""
    _prefix_repository(
        name = "abseil-cpp",
        links = {"include/absl": "include/absl"},
        libs = ["libabsl_"],
        build = _lib("all_of_it", "*.so*", linkopts = ["-pthread"]),
        aliases = {package: targets.keys() for package, targets in ABSEIL.items()},
    )
    _prefix_repository(
        name = "highway",
        links = {"include/hwy": "include/hwy"},
        libs = ["libhwy"],
        build = _lib("hwy", "libhwy.so*", defines = ["HWY_SHARED_DEFINE"]) +
                _lib("math", deps = [":hwy"]),
    )
    _prefix_repository(
        name = "googletest",
        links = {"include/gmock": "include/gmock", "include/gtest": "include/gtest"},
        libs = ["libgtest", "libgmock"],
        build = _lib("gtest", "libgtest.so*", deps = [":gmock"]) +
                _lib("gmock", "libgmock.so*") +
                _lib("gtest_main", "libgmock_main.so*", deps = [":gtest"]),
    )
    _prefix_repository(
        name = "google_benchmark",
        links = {"include/benchmark": "include/benchmark"},
        libs = ["libbenchmark"],
        build = _lib("benchmark", "libbenchmark.so*") + _lib("benchmark_main", "libbenchmark_main.so*", deps = [":benchmark"]),
    )
    _prefix_repository(name = "eigen", links = {"include": "include/eigen3"}, build = _lib("eigen"))
    _prefix_repository(
        name = "jsoncpp",
        links = {"include/json": "include/json"},
        libs = ["libjsoncpp"],
        build = _lib("jsoncpp", "libjsoncpp.so*"),
    )
    _nanobind_repository(name = "nanobind")
