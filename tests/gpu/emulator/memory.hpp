#pragma once

#include <string_view>

#include "machine.hpp"

namespace troupe::emulator {

/// Fails unless the bytes lie in one allocation that the stream's device can reach, and every
/// earlier access that they conflict with is ordered before the stream's latest operation.
void check_access(const CUstream_st& stream, std::string_view operation, const Access& access);

/// 0 unless `data` starts an allocation of the current device.
size_t allocation_bytes(const void* data);
/// On the current device.
void add_allocation(const void* data, size_t bytes);
/// Fails if an operation may still use it.
void remove_allocation(const void* data);

/// Fills with bytes that are NaN in every floating-point type.
void poison(void* data, size_t bytes);

}  // namespace troupe::emulator
