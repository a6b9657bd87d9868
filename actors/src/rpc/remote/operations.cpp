// Every public tensor operation, as a function that can be called by name.

#include <algorithm>

#include "rpc/calls/functions.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::rpc {
namespace {

bool is_number(const Value& value) {
  return std::visit([]<class T>(const T&) { return std::is_arithmetic_v<T>; }, value.variant());
}

template <auto F>
void operation(const char* name, const Parameters& parameters) {
  add_built_in(name, &detail::function_key<F>, detail::make_function(F, parameters));
}

void operation(const char* name, const auto& function, const Parameters& parameters) {
  add_built_in(name, nullptr, detail::make_function(function, parameters));
}

/// `min` and `max` reduce a tensor, and also choose among any number of plain numbers.
template <auto F>
void extreme(const char* name, const Parameters& parameters, auto is_better) {
  const detail::Function reduce = detail::make_function(F, parameters);
  const auto invoke = [=](const detail::Arguments& arguments) {
    const List& values = arguments.values();
    if (values.empty() || !is_number(values.front())) return reduce.invoke(arguments);
    return AnyFuture(ready(std::ranges::min(values, is_better, &Value::as<double>)));
  };
  add_built_in(name, &detail::function_key<F>, {parameters, reduce.arity, invoke, is_number});
}

// These save spelling each name twice. The parameters' names are those of the headers.
#define OPERATION(name, ...) operation<&troupe::name>(#name, __VA_ARGS__)
#define METHOD(name, ...) operation<&Tensor::name>(#name, {"x" __VA_OPT__(, ) __VA_ARGS__})

void add_creation() {
  const Parameter options{"options", TensorOptions{}};
  const Parameter device{"device", Device{}};
  OPERATION(empty, {"shape", options});
  OPERATION(full, {"shape", "value", options});
  OPERATION(zeros, {"shape", options});
  OPERATION(ones, {"shape", options});
  OPERATION(empty_like, {"x"});
  OPERATION(zeros_like, {"x"});
  OPERATION(ones_like, {"x"});
  OPERATION(eye, {"n", options});
  OPERATION(rand, {"shape", options});
  OPERATION(randn, {"shape", options});
  OPERATION(randint, {"low", "high", "shape", device});
  OPERATION(randperm, {"n", device});
  OPERATION(multinomial, {"weights", "samples", {"replacement", false}});
  OPERATION(uniform_, {"x", "low", "high"});
  OPERATION(normal_, {"x", "mean", "deviation"});
  operation("arange",
            [](int64_t start, std::optional<int64_t> stop, int64_t step, Device where) {
              return arange(stop ? start : 0, stop.value_or(start), step, where);
            },
            {"start", {"stop", {}}, {"step", 1}, device});
}

void add_elementwise() {
  const Parameters a_b{"a", "b"};
  const Parameters x{"x"};
  OPERATION(add, a_b);
  OPERATION(sub, a_b);
  OPERATION(mul, a_b);
  OPERATION(div, a_b);
  OPERATION(maximum, a_b);
  OPERATION(minimum, a_b);
  OPERATION(eq, a_b);
  OPERATION(ne, a_b);
  OPERATION(lt, a_b);
  OPERATION(le, a_b);
  OPERATION(gt, a_b);
  OPERATION(ge, a_b);
  OPERATION(logical_and, a_b);
  OPERATION(logical_or, a_b);
  OPERATION(equal, a_b);
  OPERATION(matmul, a_b);
  OPERATION(neg, x);
  OPERATION(sign, x);
  OPERATION(abs, x);
  OPERATION(square, x);
  OPERATION(floor, x);
  OPERATION(sqrt, x);
  OPERATION(rsqrt, x);
  OPERATION(exp, x);
  OPERATION(log, x);
  OPERATION(log1p, x);
  OPERATION(sin, x);
  OPERATION(cos, x);
  OPERATION(erf, x);
  OPERATION(tanh, x);
  OPERATION(sigmoid, x);
  OPERATION(relu, x);
  OPERATION(silu, x);
  OPERATION(softplus, x);
  OPERATION(gelu, x);
  OPERATION(gelu_tanh, x);
  OPERATION(logical_not, x);
  OPERATION(isnan, x);
  OPERATION(isfinite, x);
  OPERATION(pow, {"base", "exponent"});
  OPERATION(clamp, {"x", "low", "high"});
  OPERATION(where, {"condition", "then", "otherwise"});
  OPERATION(masked_fill, {"x", "mask", "value"});
  OPERATION(leaky_relu, {"x", {"slope", 0.01}});
}

void add_reductions() {
  const Parameters reduction{"x", {"over", Over{}}, {"keepdim", false}};
  const Parameters spread{"x", {"over", Over{}}, {"keepdim", false}, {"correction", 1}};
  OPERATION(sum, reduction);
  OPERATION(mean, reduction);
  OPERATION(norm, reduction);
  OPERATION(logsumexp, reduction);
  OPERATION(argmax, reduction);
  OPERATION(argmin, reduction);
  OPERATION(any, reduction);
  OPERATION(all, reduction);
  OPERATION(var, spread);
  OPERATION(stddev, spread);
  OPERATION(cumsum, {"x", "dim"});
  OPERATION(einsum, {"equation", "operands"});
  OPERATION(sum_to, {"x", "shape"});
  OPERATION(allclose, {"a", "b", {"rtol", 1e-5}, {"atol", 1e-8}});
  extreme<&troupe::min>("min", reduction, std::less());
  extreme<&troupe::max>("max", reduction, std::greater());
}

void add_indexing() {
  const Parameter dim{"dim", 0};
  OPERATION(cat, {"parts", dim});
  OPERATION(stack, {"parts", dim});
  OPERATION(split, {"x", "sizes", dim});
  OPERATION(chunk, {"x", "count", dim});
  OPERATION(unbind, {"x", dim});
  OPERATION(gather, {"x", "dim", "index"});
  OPERATION(scatter_add, {"x", "dim", "index", "source"});
  OPERATION(index_select, {"x", "dim", "index"});
  OPERATION(embedding, {"ids", "table"});
  OPERATION(one_hot, {"ids", "classes"});
  OPERATION(tril, {"x", {"diagonal", 0}});
  OPERATION(triu, {"x", {"diagonal", 0}});
  OPERATION(flip, {"x", "dims"});
  OPERATION(roll, {"x", "shifts", {"dims", Dims{}}});
  OPERATION(repeat, {"x", "counts"});
  OPERATION(pad, {"x", "widths", {"mode", PadMode::constant}, {"value", 0}});
  const Parameters ordering{"x", {"dim", -1}, {"descending", false}};
  OPERATION(sort, ordering);
  OPERATION(argsort, ordering);
  OPERATION(topk, {"x", "k", {"dim", -1}, {"largest", true}});
}

void add_methods() {
  METHOD(view, "shape");
  METHOD(reshape, "shape");
  METHOD(flatten, {"first", 0}, {"last", -1});
  METHOD(unsqueeze, "dim");
  METHOD(squeeze, "dim");
  METHOD(permute, "order");
  METHOD(transpose, {"a", -2}, {"b", -1});
  METHOD(expand, "shape");
  METHOD(slice, "dim", "start", {"stop", INT64_MAX}, {"step", 1});
  METHOD(narrow, "dim", "start", "length");
  METHOD(select, "dim", "index");
  METHOD(clone);
  METHOD(contiguous);
  METHOD(detach);
  METHOD(copy_, "source");
  METHOD(requires_grad_, {"required", true});
  METHOD(grad);
  METHOD(shape);
  METHOD(size, "dim");
  METHOD(numel);
  METHOD(dtype);
  METHOD(device);
  operation<&Tensor::item<double>>("item", {"x"});
  operation("to",
            [](const Tensor& x, const Value& target) {
              const auto* object = target.get_if<Value::Object>();
              if (object == nullptr) return x.to(target.as<TensorOptions>());
              return object->type == typeid(Device).name() ? x.to(target.as<Device>())
                                                           : x.to(target.as<DType>());
            },
            {"x", "options"});
}

void add_layers() {
  const Parameter weight{"weight", {}};
  const Parameter bias{"bias", {}};
  const Parameter eps{"eps", 1e-5};
  const Parameter options{"options", Dict{}};
  OPERATION(linear, {"x", "weight", bias});
  OPERATION(affine, {"x", "weight", bias});
  OPERATION(add_linear, {"start", "x", "weight"});
  OPERATION(softmax, {"x", {"dim", -1}});
  OPERATION(log_softmax, {"x", {"dim", -1}});
  OPERATION(layer_norm, {"x", weight, bias, eps});
  OPERATION(rms_norm, {"x", weight, {"eps", 1e-6}});
  OPERATION(group_norm, {"x", "groups", weight, bias, eps});
  OPERATION(batch_norm, {"x", weight, bias, eps});
  OPERATION(batch_norm_with, {"x", "mean", "variance", weight, bias, eps});
  OPERATION(dropout, {"x", "p", {"training", true}});
  OPERATION(attention, {"query", "key", "value", options});
  OPERATION(conv1d, {"x", "weight", bias, options});
  OPERATION(conv2d, {"x", "weight", bias, options});
  OPERATION(conv_transpose1d, {"x", "weight", bias, options});
  OPERATION(conv_transpose2d, {"x", "weight", bias, options});
  OPERATION(max_pool1d, {"x", "size", options});
  OPERATION(max_pool2d, {"x", "size", options});
  OPERATION(avg_pool1d, {"x", "size", options});
  OPERATION(avg_pool2d, {"x", "size", options});
  OPERATION(adaptive_avg_pool1d, {"x", "size"});
  OPERATION(adaptive_avg_pool2d, {"x", "size"});
  OPERATION(adaptive_max_pool1d, {"x", "size"});
  OPERATION(adaptive_max_pool2d, {"x", "size"});
  OPERATION(upsample, {"x", "size", {"mode", Interpolation::nearest}});
  OPERATION(rfft, {"x"});
  OPERATION(stft, {"x", "frame", options});
}

void add_losses() {
  const Parameter reduce{"reduce", Reduce::mean};
  OPERATION(cross_entropy, {"logits", "targets", reduce, {"label_smoothing", 0}});
  OPERATION(nll_loss, {"log_probabilities", "targets", reduce});
  OPERATION(mse_loss, {"x", "target", reduce});
  OPERATION(l1_loss, {"x", "target", reduce});
  OPERATION(huber_loss, {"x", "target", reduce, {"delta", 1}});
  OPERATION(binary_cross_entropy_with_logits, {"logits", "target", reduce});
}

#undef OPERATION
#undef METHOD

}  // namespace

void add_operations() {
  add_creation();
  add_elementwise();
  add_reductions();
  add_indexing();
  add_methods();
  add_layers();
  add_losses();
}

}  // namespace troupe::rpc
