#pragma once

#include <memory>
#include <string>

#include "troupe/tensor/communicator.hpp"

namespace troupe::gpu {

std::string new_communicator_id();
std::unique_ptr<Communicator> new_communicator(Device device, const std::string& id, int rank,
                                               int ranks);

}  // namespace troupe::gpu
