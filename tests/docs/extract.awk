# Turns the ```cpp blocks of Markdown pages into one source file.
#
# A block with main() is a program, and one that registers a plugin is only compiled. Any other is
# the body of a function, which sees the members of moe::docs::Scope. "<!-- not run: WHY -->" on the
# line above a block leaves it out.

function emit(  at) {
  at = "#line " first " \"" FILENAME "\"\n"
  blocks = blocks "namespace example" ++count " {\n"
  if (code ~ /int main\(/) {
    blocks = blocks at code "const moe::docs::Example example(\"" FILENAME ":" first "\", main);\n"
  } else if (code ~ /MOE_REGISTER_/) {
    blocks = blocks at code
  } else {
    blocks = blocks "struct Block : moe::docs::Scope { absl::Status Run() {\n" at code \
      "return absl::OkStatus(); } };\n" \
      "const moe::docs::Example example(\"" FILENAME ":" first "\", moe::docs::Run<Block>);\n"
  }
  blocks = blocks "}\n"
}

inside && /^ *```/ { inside = 0; emit() }
inside && /^#include/ { includes = includes $0 "\n"; $0 = "" }
inside { code = code $0 "\n" }
/^ *```cpp$/ && above !~ /<!-- not run: .+ -->/ { inside = 1; code = ""; first = FNR + 1 }
{ above = $0 }
END { printf "#include \"tests/docs/examples.h\"\n%s%s", includes, blocks }
