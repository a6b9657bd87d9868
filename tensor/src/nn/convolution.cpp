// A convolution ties three tensors together, and any one follows from the other two:
//
//             in a convolution     in a transposed one
//   output    the result           x's gradient
//   input     x's gradient         the result
//   weight    its own gradient     its own gradient
//
// So both operations are one, with the roles of input and output exchanged.

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "nn/window.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/quantize.hpp"

namespace troupe {
namespace {

using autograd::Gradient;
using autograd::Gradients;
using autograd::Needs;
using autograd::record;
using autograd::Saved;
using Part = ConvolutionArgs::Part;

/// With the input's patches as columns, each sample and group is one matrix product.
void composed_convolution(const ConvolutionArgs& args) {
  const UsePrecision exact(Precision::fp32);
  const auto& [input, weight, output] = args.parts;
  const int64_t batch = input.size(0);
  const int64_t filters = weight.size(0) / args.groups;
  const int64_t taps = weight.shape().slice(1, 4).product();
  const int64_t positions = output.size(2) * output.size(3);

  const Tensor w = weight.view({args.groups, filters, taps});
  const Tensor y = output.view({batch, args.groups, filters, positions});
  if (args.wanted == Part::input) {
    const Shape patches{batch,          input.size(1),  weight.size(2),
                        weight.size(3), output.size(2), output.size(3)};
    input.copy_(fold(matmul(w.transpose(), y).view(patches), args.window, input.shape()));
    return;
  }
  const Tensor x = unfold(input, args.window, 0).reshape({batch, args.groups, taps, positions});
  if (args.wanted == Part::output) {
    y.copy_(matmul(w, x));
  } else {
    w.copy_(sum(matmul(y, x.transpose()), 0));
  }
}

/// `image` with its channels innermost in memory.
Tensor with_channels_last(const Tensor& image) {
  const Tensor pixels = image.permute({0, 2, 3, 1});
  if (pixels.is_contiguous()) return image;
  return image.flatten(2).transpose().contiguous().view(pixels.shape()).permute({0, 3, 1, 2});
}

struct ConvolutionProblem {
  std::array<Shape, 3> shapes;  // The shapes of the three parts, as images.
  Window window;
  int64_t groups = 1;
  int axes = 2;
  DType type = DType::f32;  // What the operands are rounded to.
  bool channels_last = false;

  /// `x` as the kernel reads that part, without history. Doing this twice copies nothing more.
  Tensor prepared(Part part, const Tensor& x) const {
    const Tensor image = weight_as(x, type).reshape(shapes[part]);
    return channels_last ? with_channels_last(image) : image.contiguous();
  }

  /// One part from the other two, without history, in `type` or else in its compute type.
  Tensor solve(Part wanted, std::initializer_list<std::pair<Part, Tensor>> given) const {
    const Device device = given.begin()->second.device();
    const bool has_kernel = backend(device).fused(type) != nullptr;
    const Shape& shape = shapes[wanted];
    const Tensor result =
        channels_last
            ? empty({shape[0], shape[2], shape[3], shape[1]}, {type, device}).permute({0, 3, 1, 2})
            : empty(shape, {has_kernel ? type : compute_type(type), device});
    ConvolutionArgs args{
        .wanted = wanted, .window = window, .groups = groups, .channels_last = channels_last};
    args.parts[wanted] = result;
    for (const auto& [part, x] : given) args.parts[part] = prepared(part, x).to(result.dtype());

    FusedKernels* fused = backend(result.device()).fused(result.dtype());
    if (fused == nullptr || std::ranges::count(args.parts, 0, &Tensor::numel) > 0) {
      composed_convolution(args);
    } else {
      fused->convolution(args);
    }
    return result.flatten(2).contiguous().view(with_axes(shape, axes));
  }
};

/// The inverse of `swept_shape`: the shape of an image over which the window has as many positions
/// as `swept` has pixels, with `extra` pixels left over.
Shape unswept_shape(std::string_view name, int axes, Shape swept, const Window& window,
                    const std::array<int64_t, 2>& extra) {
  for (int axis = 0; axis < 2; ++axis) {
    const WindowAxis& along = window[axis];
    if (extra[axis] >= along.stride) {
      throw ShapeError("{}: the output padding is {}, but must be less than the stride, {}", name,
                       extra[axis], along.stride);
    }
    int64_t& length = swept[2 + axis];
    length = (length - 1) * along.stride + along.span() - 2 * along.padding + extra[axis];
    if (length < 1) {
      throw ShapeError("{}: a padding of {} leaves nothing of the result in dimension {}; pad less",
                       name, along.padding, axis + axes);
    }
  }
  return swept;
}

/// Checks the arguments. `x` is the part called `from`.
ConvolutionProblem pose(std::string_view name, int axes, Part from, const Tensor& x,
                        const Tensor& weight, const ConvOptions& options) {
  const int64_t groups = options.groups;
  const Shape image = image_shape(name, axes, x);
  if (weight.rank() != x.rank() || groups < 1 || weight.size(0) % groups != 0 ||
      x.size(1) != (from == Part::input ? weight.size(1) * groups : weight.size(0))) {
    throw ShapeError(
        "{}: {} does not fit the weight {} with groups = {}; a weight is [{}, window...]", name,
        x.shape(), weight.shape(), groups,
        from == Part::input ? "out, in / groups" : "in, out / groups");
  }
  const Window window = make_window(name, axes, Extent(weight.shape().slice(2, weight.rank())),
                                    options.stride, options.padding, options.dilation);
  const Shape filters = image_shape(name, axes, weight);
  const auto extra = per_axis(name, "output padding", axes, options.output_padding, 0);

  if (from == Part::output) {
    Shape input = unswept_shape(name, axes, image, window, extra);
    input[1] = weight.size(1) * groups;
    return {{input, filters, image}, window, groups, axes};
  }
  if (extra[0] + extra[1] > 0) {
    throw ShapeError("{}: only a transposed convolution takes an output padding", name);
  }
  Shape output = swept_shape(name, axes, image, window);
  output[1] = weight.size(0);
  return {{image, filters, output}, window, groups, axes};
}

Tensor convolve(std::string_view name, int axes, Part from, const Tensor& x, const Tensor& weight,
                const Tensor& bias, const ConvOptions& options) {
  const Part to = from == Part::input ? Part::output : Part::input;
  ConvolutionProblem problem = pose(name, axes, from, x, weight, options);
  problem.type = product_type(name, {x, weight, bias});
  const FusedKernels* fused = backend(x.device()).fused(problem.type);
  problem.channels_last =
      fused != nullptr && std::ranges::count(problem.shapes, 0, &Shape::product) == 0 &&
      fused->prefers_channels_last(problem.type, weight.size(1), weight.size(0) / problem.groups);
  const Tensor rounded =
      problem.channels_last ? problem.prepared(from, x) : x.detach().to(problem.type);
  const Tensor out = problem.solve(to, {{from, rounded}, {Part::weight, weight}});
  if (bias.defined()) {
    if (bias.shape() != Shape{out.size(1)}) {
      throw ShapeError("{}: the bias {} does not fit {} output channels", name, bias.shape(),
                       out.size(1));
    }
    out.flatten(2) += bias.detach().unsqueeze(1);
  }

  const auto backward = [problem, from, to, w = Saved(weight),
                         x = Saved(weight.requires_grad() ? rounded : Tensor())](const Tensor& grad,
                                                                                 Needs needs) {
    const Tensor g = problem.prepared(to, grad);
    Gradients gradients(3);
    if (needs[0]) gradients[0] = problem.solve(from, {{to, g}, {Part::weight, *w}});
    if (needs[1]) {
      gradients[1] = Gradient([=](const Tensor& sum, bool accumulate) {
        Gradient(problem.solve(Part::weight, {{from, *x}, {to, g}})).write(sum, accumulate);
      });
    }
    if (needs[2]) gradients[2] = sum(grad.to(compute_type(grad.dtype())).flatten(2), {0, 2});
    return gradients;
  };
  return record(name, {x, weight, bias}, out.to(problem.type), backward);
}

}  // namespace

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvOptions& options) {
  return convolve("conv1d", 1, Part::input, x, weight, bias, options);
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvOptions& options) {
  return convolve("conv2d", 2, Part::input, x, weight, bias, options);
}

Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvOptions& options) {
  return convolve("conv_transpose1d", 1, Part::output, x, weight, bias, options);
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvOptions& options) {
  return convolve("conv_transpose2d", 2, Part::output, x, weight, bias, options);
}

}  // namespace troupe
