// Finds out by experiment whether a router's choices for a token depend on
// later tokens. A later token holds the byte that an earlier one is to predict,
// so such a router can leak the answer, and its loss is not comparable.

#ifndef TOOLS_TRAINING_LOOKAHEAD_H_
#define TOOLS_TRAINING_LOOKAHEAD_H_

#include "absl/status/statusor.h"
#include "moe/base/context.h"
#include "tools/training/byte_model.h"
#include "tools/training/corpus.h"

namespace moe {

struct Lookahead {
  bool any() const { return in_training || at_inference; }

  bool in_training = false;
  bool at_inference = false;
};

// Replaces the end of `batch` in several ways, and looks for a change in the
// experts or the weights of a token before it. A finding is proof; finding
// nothing is not.
absl::StatusOr<Lookahead> DetectLookahead(Context& context,
                                          const ByteModel& model,
                                          const TextBatch& batch);

}  // namespace moe

#endif  // TOOLS_TRAINING_LOOKAHEAD_H_
