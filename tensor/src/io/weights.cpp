#include "troupe/tensor/weights.hpp"

namespace troupe {

const LazyTensor& find_weight(const Weights& given, const std::string& name, const Shape& shape) {
  const auto found = given.find(name);
  if (found == given.end()) throw InputError("the weights have no tensor '{}'", name);
  if (found->second.shape != shape) {
    throw InputError("the tensor '{}' is {} in the weights, but {} in the model", name,
                     found->second.shape, shape);
  }
  return found->second;
}

}  // namespace troupe
