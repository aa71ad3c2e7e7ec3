"""C++ rules with the project's compiler options."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

COPTS = [
    "-std=c++20",
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    # Fusing at the compiler's whim would make a token's bits depend on its tile.
    "-ffp-contract=off",
]

# Test code is not optimised, which halves its compile time.
UNOPTIMISED = ["-O0", "-U_FORTIFY_SOURCE"]

def _precompiled(header):
    """The options and the dependencies with which a source starts from that target of this package."""
    return [
        select({Label("//tools/build:precompiling"): [value], "//conditions:default": []})
        for value in ("-includetools/build/%s.h" % header, Label("//tools/build:" + header))
    ]

def moe_library(name, copts = [], implementation_deps = [], precompiled = "for_libraries", **kwargs):
    """As cc_library. `precompiled` may be "for_tests", with UNOPTIMISED, or None for kernels."""
    if precompiled and "srcs" in kwargs:
        options, header = _precompiled(precompiled)
        copts = copts + options
        implementation_deps = implementation_deps + header
    cc_library(name = name, copts = COPTS + copts, implementation_deps = implementation_deps, **kwargs)

def moe_plugin(name, loadable = False, **kwargs):
    """A library that registers a router, an expert or a backend.

    Args:
      name: The library, for linking into a program.
      loadable: Also build `<name>.so`, for `moe --plugin` and `moe::LoadPlugin`.
      **kwargs: As for cc_library.
    """

    # Nothing refers to a plugin by symbol, so without `alwayslink` the linker would drop it.
    moe_library(name = name, alwayslink = True, **kwargs)
    if loadable:
        exports = Label("//moe/plugin:library.lds")
        moe_binary(
            name = name + ".so",
            additional_linker_inputs = [exports],
            linkopts = ["-Wl,--version-script=$(location %s)" % exports],
            linkshared = True,
            deps = [name, Label("//moe/plugin:library"), Label("//tools/build:runtime_shim")],
            **{key: kwargs[key] for key in ["testonly", "visibility"] if key in kwargs}
        )

def moe_binary(name, copts = [], **kwargs):
    cc_binary(name = name, copts = COPTS + copts, **kwargs)

def moe_test(name, deps = [], copts = [], size = "small", **kwargs):
    """A GoogleTest binary."""
    options, header = _precompiled("for_tests")
    cc_test(
        name = name,
        size = size,
        copts = COPTS + UNOPTIMISED + copts + options,
        deps = deps + [Label("@googletest//:gtest_main")] + header,
        **kwargs
    )

def rules_so_far():
    """Returns the libraries that the calling BUILD file has defined, so that no list is kept."""
    return [":" + name for name, rule in native.existing_rules().items() if rule["kind"] == "cc_library"]

def moe_conformance_test(name, deps, router = {}, experts = {}, **kwargs):
    """Runs the checks that docs/plugins.md lists on a small layer with the given plugins.

    Args:
      name: The test.
      deps: The moe_plugin targets that register them.
      router: A router's name, or the config's `router` section as a dict.
      experts: The same for a kind of expert.
      **kwargs: As for cc_test.
    """
    if not router and not experts:
        fail("%s must name the plugin to check, with `router` or `experts`" % name)
    config = {
        section: {"type": value} if type(value) == "string" else value
        for section, value in {"experts": experts, "router": router}.items()
    }
    moe_test(
        name = name,
        env = {"MOE_CONFORMANCE_CONFIG": json.encode(config).replace("$", "$$")},
        deps = deps + [Label("//tests/kit:conformance_main")],
        **kwargs
    )
