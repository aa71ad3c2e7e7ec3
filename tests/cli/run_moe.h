// Runs the real `moe` program.

#ifndef TESTS_CLI_RUN_MOE_H_
#define TESTS_CLI_RUN_MOE_H_

#include <string>
#include <vector>

namespace moe::cli {

struct Outcome {
  int status;  // 128 plus the signal, if one ended it.
  std::string out;
  std::string err;
};

// `prelude` is shell code that runs first, such as "ulimit -f 1".
Outcome RunMoe(const std::vector<std::string>& arguments,
               const std::string& prelude = ":");

}  // namespace moe::cli

#endif  // TESTS_CLI_RUN_MOE_H_
