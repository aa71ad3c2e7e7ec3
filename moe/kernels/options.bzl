"""Compiler options for sources that hold tiles."""

# Otherwise gcc keeps each integer sum in two registers, and spills a whole tile.
KERNEL_COPTS = select({
    Label("//tools/build:clang"): [],
    "//conditions:default": ["-fno-tree-pre"],
})
