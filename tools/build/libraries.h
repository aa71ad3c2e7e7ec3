// What most sources include. The build and tidy.py parse it once, not for each.

#ifndef TOOLS_BUILD_LIBRARIES_H_
#define TOOLS_BUILD_LIBRARIES_H_

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <ranges>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

#if __has_include("gmock/gmock.h")
#include "gmock/gmock.h"
#endif

#endif  // TOOLS_BUILD_LIBRARIES_H_
