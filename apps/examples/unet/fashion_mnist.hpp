#pragma once

#include <filesystem>

#include "troupe/tensor/tensor.hpp"

namespace unet {

/// One of Fashion-MNIST's gzipped image files, as u8 [images, 1, 28, 28]. Throws an `InputError` if
/// it is missing or damaged.
troupe::Tensor read_images(const std::filesystem::path& path);

}  // namespace unet
