"""Generates moe::InterfaceVersion(), which tells whether a loadable plugin fits its host."""

load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")

_SCRIPT = r"""
set -euo pipefail
out=$1
shift
hash=$(cat "$@" | sha256sum | cut -c1-12)
echo "namespace moe { const char* InterfaceVersion() { return \"$hash\"; } }" >"$out"
"""

def _interface_version_impl(ctx):
    reached = depset(transitive = [dep[CcInfo].compilation_context.headers for dep in ctx.attr.deps])
    own = [file for file in reached.to_list() if file.owner.workspace_name == ctx.label.workspace_name]
    source = ctx.actions.declare_file(ctx.label.name + ".cc")
    ctx.actions.run_shell(
        inputs = own,
        outputs = [source],
        arguments = [source.path] + sorted([file.path for file in own]),
        command = _SCRIPT,
        use_default_shell_env = True,
    )
    return DefaultInfo(files = depset([source]))

interface_version = rule(
    implementation = _interface_version_impl,
    attrs = {"deps": attr.label_list(providers = [CcInfo], doc = "The interfaces.")},
)
