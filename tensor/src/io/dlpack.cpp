#include "troupe/tensor/dlpack.hpp"

#include <array>
#include <bit>

#include <dlpack/dlpack.h>

#include "core/capture.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/plugin.hpp"

namespace troupe {
namespace {

constexpr uint8_t dlpack_bool = 6;  // kDLBool, which the header names from version 0.8.

constexpr std::array<std::pair<DType, uint8_t>, 8> dlpack_codes{{
    {DType::boolean, dlpack_bool},
    {DType::u8, kDLUInt},
    {DType::i32, kDLInt},
    {DType::i64, kDLInt},
    {DType::f16, kDLFloat},
    {DType::bf16, kDLBfloat},
    {DType::f32, kDLFloat},
    {DType::f64, kDLFloat},
}};

/// What an exported `DLManagedTensor` points into.
struct Exported {
  std::shared_ptr<Storage> storage;
  Shape shape;
  Strides strides;
  DLManagedTensor managed{};

  static void release(DLManagedTensor* self) { delete static_cast<Exported*>(self->manager_ctx); }
};

/// Calls the exporter's deleter on destruction, if `managed` has been set.
struct Imported {
  DLManagedTensor* managed = nullptr;

  ~Imported() {
    if (managed != nullptr && managed->deleter != nullptr) managed->deleter(managed);
  }
};

class ImportedStorage final : public Storage {
 public:
  ImportedStorage(std::byte* data, int64_t bytes, std::shared_ptr<Imported> owner)
      : Storage({}, data, bytes), owner_(std::move(owner)) {}

 private:
  std::shared_ptr<Imported> owner_;
};

DType imported_dtype(DLDataType type) {
  for (const auto& [dtype, code] : dlpack_codes) {
    if (type.code == code && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  throw TypeError(
      "from_dlpack: the type with code {}, {} bits and {} lanes is none of bool, u8, i32, i64, "
      "f16, "
      "bf16, f32 and f64; convert it first",
      type.code, type.bits, type.lanes);
}

Device imported_device(const DLDevice& device) {
  const auto kind = std::bit_cast<int32_t>(device.device_type);  // It may be newer than the header.
  if (kind == kDLCPU || kind == kDLCUDAHost) return {};
  if (kind == kDLCUDA) return {Device::Kind::cuda, device.device_id};
  throw Error("from_dlpack: the device type {} is neither the CPU nor CUDA; move the tensor first",
              kind);
}

Shape imported_shape(const DLTensor& tensor) {
  if (tensor.ndim < 0 || tensor.ndim > max_rank) {
    throw ShapeError("from_dlpack: {} dimensions are not from 0 to {}", tensor.ndim, max_rank);
  }
  if (tensor.ndim > 0 && tensor.shape == nullptr) throw Error("from_dlpack: the shape is null");
  return Shape(std::span<const int64_t>(tensor.shape, tensor.ndim));
}

Strides imported_strides(const DLTensor& tensor, const Shape& shape) {
  const bool is_empty = shape.product() == 0;
  Strides strides = contiguous_strides(shape);
  if (tensor.strides == nullptr || is_empty) return strides;
  for (int d = 0; d < shape.size(); ++d) {
    if (shape[d] == 1) continue;  // Libraries put anything here.
    if (tensor.strides[d] < 0) {
      throw ShapeError("from_dlpack: dimension {} has the stride {}; make a contiguous copy first",
                       d, tensor.strides[d]);
    }
    strides[d] = tensor.strides[d];
  }
  return strides;
}

/// From the first element to the end of the last.
int64_t spanned_bytes(DType dtype, const Shape& shape, const Strides& strides) {
  if (shape.product() == 0) return 0;
  int64_t total = 1;
  bool overflows = false;
  for (int d = 0; d < shape.size(); ++d) {
    int64_t reach = 0;
    overflows |= __builtin_mul_overflow(shape[d] - 1, strides[d], &reach);
    overflows |= __builtin_add_overflow(total, reach, &total);
  }
  if (overflows || __builtin_mul_overflow(total, size_of(dtype), &total)) {
    throw ShapeError("from_dlpack: the shape {} with strides {} fits no memory", shape, strides);
  }
  return total;
}

std::byte* first_element(const DLTensor& tensor, DType dtype, int64_t bytes) {
  if (tensor.data == nullptr) throw Error("from_dlpack: the data is null");
  const auto base = reinterpret_cast<uintptr_t>(tensor.data);
  uintptr_t end = 0;
  if (__builtin_add_overflow(base, tensor.byte_offset, &end) ||
      __builtin_add_overflow(end, bytes, &end)) {
    throw ShapeError("from_dlpack: the byte offset {} fits no memory", tensor.byte_offset);
  }
  if ((base + tensor.byte_offset) % size_of(dtype) != 0) {
    throw Error("from_dlpack: the address is not aligned for {}; make a copy first", dtype);
  }
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

}  // namespace

DLManagedTensor* to_dlpack(const Tensor& tensor) {
  if (tensor.requires_grad()) {
    throw Error("to_dlpack: gradients do not cross to other libraries; detach() the tensor first");
  }
  if (is_quantized(tensor.dtype())) {
    throw TypeError("to_dlpack: DLPack has no type for {}; dequantize() the tensor first",
                    tensor.dtype());
  }
  const Device device = tensor.device();
  refuse_capture(device, "export a tensor", "return it, and export it then");
  current_stream(device)->synchronize();

  const DType dtype = tensor.dtype();
  const uint8_t code =
      std::ranges::find(dlpack_codes, dtype, [](auto row) { return row.first; })->second;
  auto* exported = new Exported{tensor.storage(), tensor.shape(), tensor.strides()};
  exported->managed = {.dl_tensor = {.data = tensor.numel() > 0 ? tensor.raw_data() : nullptr,
                                     .device = {device.is_cuda() ? kDLCUDA : kDLCPU, device.index},
                                     .ndim = tensor.rank(),
                                     .dtype = {code, static_cast<uint8_t>(8 * size_of(dtype)), 1},
                                     .shape = &exported->shape[0],
                                     .strides = &exported->strides[0],
                                     .byte_offset = 0},  // Several libraries take no other.
                       .manager_ctx = exported,
                       .deleter = &Exported::release};
  return &exported->managed;
}

Tensor from_dlpack(DLManagedTensor* managed) {
  if (managed == nullptr) throw Error("from_dlpack: the tensor is null");
  const DLTensor& source = managed->dl_tensor;
  const DType dtype = imported_dtype(source.dtype);
  const Device device = imported_device(source.device);
  const Shape shape = imported_shape(source);
  const Strides strides = imported_strides(source, shape);
  const int64_t bytes = spanned_bytes(dtype, shape, strides);
  Backend& its_backend = backend(device);  // Throws if there is no such GPU.
  std::byte* data = bytes > 0 ? first_element(source, dtype, bytes) : nullptr;

  const auto owner = std::make_shared<Imported>();
  std::shared_ptr<Storage> storage;
  if (bytes == 0) {
    storage = its_backend.allocate(0);
  } else if (managed->deleter == &Exported::release) {
    // Reuses Troupe's own storage, which knows its version and the streams that use it.
    storage = static_cast<const Exported*>(managed->manager_ctx)->storage;
  } else if (device.is_cuda()) {
    storage = cuda_plugin().borrow(device.index, data, bytes, owner);
  } else {
    storage = std::make_shared<ImportedStorage>(data, bytes, owner);
  }
  const int64_t offset = bytes > 0 ? (data - storage->data()) / size_of(dtype) : 0;
  Tensor tensor(std::move(storage), dtype, shape, strides, offset);
  owner->managed = managed;
  return tensor;
}

}  // namespace troupe
