#pragma once

#include <memory>

#include "troupe/tensor/backend.hpp"

namespace troupe::gpu {

/// Creates the device's context.
std::unique_ptr<Backend> new_backend(int index);

}  // namespace troupe::gpu
