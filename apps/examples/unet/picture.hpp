#pragma once

#include <filesystem>

#include "troupe/tensor/tensor.hpp"

namespace unet {

/// Writes a PNG with one row of images for each of `rows`, which are [images, 1, height, width].
/// 0 is black and 1 is white.
void write_picture(const std::filesystem::path& path, const troupe::Tensors& rows);

}  // namespace unet
