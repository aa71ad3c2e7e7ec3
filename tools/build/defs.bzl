"""C++ rules with the project's compiler options."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

_COPTS = [
    "-std=c++20",
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    # Fusing at the compiler's whim would make a token's bits depend on its tile.
    "-ffp-contract=off",
]

def moe_library(name, copts = [], **kwargs):
    cc_library(name = name, copts = _COPTS + copts, **kwargs)

def moe_plugin(name, **kwargs):
    """A library that registers a router, an expert or a backend.

    Nothing refers to a plugin by symbol, so without `alwayslink` the linker would drop it.
    """
    moe_library(name = name, alwayslink = True, **kwargs)

def moe_binary(name, copts = [], **kwargs):
    cc_binary(name = name, copts = _COPTS + copts, **kwargs)

def moe_test(name, deps = [], copts = [], size = "small", **kwargs):
    """A GoogleTest binary. Test code is not optimised, which halves its compile time."""
    cc_test(
        name = name,
        size = size,
        copts = _COPTS + ["-O0", "-U_FORTIFY_SOURCE"] + copts,
        deps = deps + [Label("@googletest//:gtest_main")],
        **kwargs
    )

def rules_so_far():
    """Returns the libraries that the calling BUILD file has defined, so that no list is kept."""
    return [":" + name for name, rule in native.existing_rules().items() if rule["kind"] == "cc_library"]
