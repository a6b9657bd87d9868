#pragma once

#include <cstddef>

namespace troupe::emulator {

/// Only an allocation of a multiple of this can be exported.
inline constexpr size_t ipc_page = 2 << 20;

/// For memory that is about to be freed. If it was exported, other processes now read NaN there.
void end_export(void* data, size_t bytes);

}  // namespace troupe::emulator
