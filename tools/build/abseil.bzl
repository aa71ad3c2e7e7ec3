"""The parts of Abseil that this project uses. `tools/lint/run` checks the includes against them."""

# Package -> target -> the headers that the target provides.
ABSEIL = {
    "absl/base": {"no_destructor": ["no_destructor.h"]},
    "absl/cleanup": {"cleanup": ["cleanup.h"]},
    "absl/functional": {"function_ref": ["function_ref.h"]},
    "absl/status": {"status": ["status.h"], "statusor": ["statusor.h"]},
    "absl/strings": {
        "str_format": ["str_format.h"],
        "strings": [
            "ascii.h",
            "escaping.h",
            "match.h",
            "numbers.h",
            "str_cat.h",
            "str_join.h",
            "str_replace.h",
            "str_split.h",
            "strip.h",
            "substitute.h",
        ],
    },
}

ABSEIL_LABELS = [
    "@abseil-cpp//%s:%s" % (package, target)
    for package, targets in ABSEIL.items()
    for target in targets
]
