// The description of a top-K router: how logits become scores, which experts
// win, and how their scores become weights. As data, it runs on any backend.

#ifndef MOE_ROUTING_GATING_H_
#define MOE_ROUTING_GATING_H_

#include <cstdint>

namespace moe {

enum class Score : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

// Experts form `count` equal groups, of which a token keeps the best `kept`.
// A group's score is the sum of its best `top` members.
struct GroupLimit {
  bool limits() const { return count > 1 && kept > 0 && kept < count; }

  int64_t count = 1;
  int64_t kept = 0;
  int64_t top = 2;
};

struct Gating {
  Score score = Score::kSoftmax;

  // Experts are chosen by score + bias; weights come from the score alone.
  bool selection_bias = false;
  float bias_update_rate = 0;
  GroupLimit groups;

  // Divides the chosen scores by max(norm + norm_epsilon, norm_floor).
  bool normalize = true;
  float norm_order = 1;
  float norm_epsilon = 0;
  float norm_floor = 0;

  float scale = 1;  // Applied after normalising.
};

}  // namespace moe

#endif  // MOE_ROUTING_GATING_H_
