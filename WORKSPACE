workspace(name = "moekit")

load("//tools/build:offline.bzl", "offline_shims")

offline_shims()

load("//tools/build:deps.bzl", "moe_prefix_deps")

moe_prefix_deps()
