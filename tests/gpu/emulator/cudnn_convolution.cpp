// A graph of one two-dimensional convolution.

#include <array>
#include <stdexcept>

#include "cudnn_descriptor.hpp"
#include "numbers.hpp"

namespace troupe::emulator {
namespace {

class Convolution {
 public:
  enum Part : uint8_t { x, w, y };

  explicit Convolution(const BackendDescriptor& pass) {
    const auto read = [&](Part part, AttributeName window, std::array<AttributeName, 3> names) {
      wanted = part;
      for (const AttributeName name : names) tensors.emplace_back(pass.part(name));
      const BackendDescriptor& settings = pass.part(window);
      padding_ = settings.numbers.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
      stride_ = settings.numbers.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
      dilation_ = settings.numbers.at(CUDNN_ATTR_CONVOLUTION_DILATIONS);
      correlates_ = settings.number(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CROSS_CORRELATION;
    };
    if (pass.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR) {
      read(y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
           {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y});
    } else if (pass.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR) {
      read(x, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
           {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY});
    } else {
      read(w, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
           {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY});
    }
  }

  bool is_valid() const {
    const auto fits = [&](int d) {
      const int64_t span = (size(w, 2 + d) - 1) * dilation_[d] + 1;
      return size(y, 2 + d) == (size(x, 2 + d) + 2 * padding_[d] - span) / stride_[d] + 1;
    };
    return correlates_ && fits(0) && fits(1) && size(x, 0) == size(y, 0) &&
           size(w, 0) == size(y, 1) && size(x, 1) % size(w, 1) == 0 &&
           size(y, 1) % (size(x, 1) / size(w, 1)) == 0;
  }

  // Each term ties one element of each part together, and adds the product of two to the third.
  void run(const std::array<void*, 3>& data) const {
    std::array<std::vector<double>, 3> values;
    for (const Part part : {x, w, y}) {
      values[part].resize(tensors[part].count());
      for (int64_t i = 0; part != wanted && i < tensors[part].count(); ++i) {
        values[part][i] = read_number(data[part], tensors[part].number_type(), i);
      }
    }
    const int64_t per_group = size(y, 1) / (size(x, 1) / size(w, 1));
    for (int64_t n = 0; n < size(y, 0); ++n) {
      for (int64_t k = 0; k < size(y, 1); ++k) {
        for (int64_t c = 0; c < size(w, 1); ++c) {
          add_plane({&values[x][tensors[x].place(n, k / per_group * size(w, 1) + c, 0, 0)],
                     &values[w][tensors[w].place(k, c, 0, 0)],
                     &values[y][tensors[y].place(n, k, 0, 0)]});
        }
      }
    }
    for (int64_t i = 0; i < tensors[wanted].count(); ++i) {
      write_number(data[wanted], tensors[wanted].number_type(), i, values[wanted][i]);
    }
  }

  Part wanted = y;
  std::vector<CudnnTensor> tensors;

 private:
  int64_t size(Part part, int d) const { return tensors[part].sizes[d]; }

  void add_plane(const std::array<double*, 3>& planes) const {
    for (int64_t tap = 0; tap < size(w, 2) * size(w, 3); ++tap) {
      const int64_t r = tap / size(w, 3);
      const int64_t s = tap % size(w, 3);
      for (int64_t p = 0; p < size(y, 2); ++p) {
        const int64_t row = p * stride_[0] + r * dilation_[0] - padding_[0];
        if (row < 0 || row >= size(x, 2)) continue;
        for (int64_t q = 0; q < size(y, 3); ++q) {
          const int64_t column = q * stride_[1] + s * dilation_[1] - padding_[1];
          if (column < 0 || column >= size(x, 3)) continue;
          const std::array term{planes[x] + tensors[x].place(0, 0, row, column),
                                planes[w] + tensors[w].place(0, 0, r, s),
                                planes[y] + tensors[y].place(0, 0, p, q)};
          *term[wanted] += *term[(wanted + 1) % 3] * *term[(wanted + 2) % 3];
        }
      }
    }
  }

  std::vector<int64_t> padding_, stride_, dilation_;
  bool correlates_ = false;
};

}  // namespace

CudnnWork convolution_work(const BackendDescriptor& pass) {
  const Convolution convolution(pass);
  if (!convolution.is_valid()) throw std::out_of_range("the sizes do not fit");
  return {"a convolution", workspace_bytes, [convolution](const Binder& address_of) {
            std::array<void*, 3> data{};
            for (int part = 0; part < 3; ++part) {
              data[part] = address_of(convolution.tensors[part], part == convolution.wanted);
            }
            return [convolution, data] { convolution.run(data); };
          }};
}

}  // namespace troupe::emulator
