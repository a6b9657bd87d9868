#include "gguf/gguf_file.hpp"

#include <bit>

#include "troupe/tensor/file.hpp"
#include "troupe/tensor/lazy_rows.hpp"

namespace troupe::lm {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t gguf_alignment = 32;

int64_t padding_after(int64_t bytes) { return -bytes & (gguf_alignment - 1); }
int64_t stored_bytes(const LazyTensor& x) { return x.shape.product() * size_of(x.dtype); }

uint32_t ggml_type(DType dtype) {
  static const std::map<DType, uint32_t> types{
      {DType::f32, 0}, {DType::f16, 1}, {DType::q8, 8}, {DType::bf16, 30}};
  return types.at(dtype);
}

class GgufHeader {
 public:
  template <class Number>
  void put(Number number) {
    text.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  void put(const std::string& string) {
    put<uint64_t>(string.size());
    text += string;
  }

  /// With its type's code in front.
  void put_value(int64_t number) { put_value(static_cast<uint32_t>(number)); }
  void put_value(double number) { put_value(static_cast<float>(number)); }
  template <class T>
  void put_value(const T& value) {
    put(code<T>());
    put(value);
  }
  template <class T>
  void put_value(const std::vector<T>& values) {
    put(array_code);
    put(code<T>());
    put<uint64_t>(values.size());
    for (const T& value : values) put(value);
  }

  /// ggml lists the innermost dimension first, and counts it in numbers, not in blocks.
  void put_description(const std::string& name, const LazyTensor& x, int64_t offset) {
    put(name);
    put<uint32_t>(x.shape.size());
    put<uint64_t>(x.shape.back() * (is_quantized(x.dtype) ? quantization_block : 1));
    for (int d = x.shape.size() - 2; d >= 0; --d) put<uint64_t>(x.shape[d]);
    put(ggml_type(x.dtype));
    put<uint64_t>(offset);
  }

  std::string text = "GGUF";

 private:
  static constexpr uint32_t array_code = 9;

  template <class T>
  static uint32_t code() {
    if (std::is_same_v<T, uint32_t>) return 4;
    if (std::is_same_v<T, int32_t>) return 5;
    if (std::is_same_v<T, float>) return 6;
    return std::is_same_v<T, bool> ? 7 : 8;
  }
};

}  // namespace

void GgufFile::write(const std::filesystem::path& path) const {
  GgufHeader header;
  header.put<uint32_t>(3);
  header.put<uint64_t>(tensors.size());
  header.put<uint64_t>(metadata.size());
  for (const auto& [key, value] : metadata) {
    header.put(key);
    std::visit([&](const auto& content) { header.put_value(content); }, value);
  }
  for (int64_t offset = 0; const auto& [name, tensor] : tensors) {
    header.put_description(name, tensor, offset);
    offset += stored_bytes(tensor) + padding_after(stored_bytes(tensor));
  }

  AtomicFile file(path);
  file.write(header.text.append(padding_after(std::ssize(header.text)), 0));
  for (const auto& [name, tensor] : tensors) {
    const auto append = [&](const Tensor& rows) {
      const Tensor packed = rows.contiguous();
      file.write(std::span(packed.raw_data(), packed.bytes()));
    };
    for_each_piece(tensor, append, name);
    file.write(std::string(padding_after(stored_bytes(tensor)), 0));
  }
  file.commit();
}

}  // namespace troupe::lm
