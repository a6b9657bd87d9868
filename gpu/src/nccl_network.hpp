#pragma once

// NCCL opens sockets of its own, which it neither authenticates nor encrypts. So it is kept to its
// host, unless the user sets TROUPE_NCCL_BETWEEN_HOSTS=1.

#include <string>

namespace troupe::gpu {

/// Call it before any call of NCCL's, which reads its settings once.
void confine_nccl();

/// As `DeviceInfo::link_domain`.
std::string nccl_domain();

}  // namespace troupe::gpu
