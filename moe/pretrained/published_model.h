// A model in someone else's layout, which holds more than MoE layers.

#ifndef MOE_PRETRAINED_PUBLISHED_MODEL_H_
#define MOE_PRETRAINED_PUBLISHED_MODEL_H_

#include "moe/io/stored_layer.h"
#include "moe/pretrained/model_weights.h"

namespace moe::pretrained {

class PublishedModel : public StoredModel, public ModelWeights {};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_PUBLISHED_MODEL_H_
