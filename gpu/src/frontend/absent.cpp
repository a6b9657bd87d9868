// Stands for plan.cpp in a build without cudnn-frontend.

#include "attention/plan.hpp"

namespace troupe::gpu {

bool AttentionPlan::is_available() { return false; }

AttentionPlan::AttentionPlan(const AttentionPass& /*pass*/, const CudnnTarget& /*target*/) {
  throw Error("this build has no cudnn-frontend");
}

int64_t AttentionPlan::workspace_bytes() const { return 0; }
void AttentionPlan::execute(cudnnHandle_t /*handle*/, const Addresses& /*addresses*/,
                            void* /*workspace*/) const {}

}  // namespace troupe::gpu
