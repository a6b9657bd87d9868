#include "troupe/tensor/elementwise.hpp"

#include <limits>

#include "ops/map.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe {

Tensor add(const Operand& a, const Operand& b) { return map<formulas::Add>("add", a, b); }
Tensor sub(const Operand& a, const Operand& b) { return map<formulas::Sub>("sub", a, b); }
Tensor mul(const Operand& a, const Operand& b) { return map<formulas::Mul>("mul", a, b); }
Tensor div(const Operand& a, const Operand& b) { return map<formulas::Div>("div", a, b); }
Tensor pow(const Operand& base, const Operand& exponent) {
  return map<formulas::Pow>("pow", base, exponent);
}
Tensor maximum(const Operand& a, const Operand& b) {
  return map<formulas::Maximum>("maximum", a, b);
}
Tensor minimum(const Operand& a, const Operand& b) {
  return map<formulas::Minimum>("minimum", a, b);
}

Tensor clamp(const Tensor& x, const Operand& low, const Operand& high) {
  return map<formulas::Clamp>("clamp", x, low, high);
}

Tensor where(const Tensor& condition, const Operand& then, const Operand& otherwise) {
  if (condition.dtype() != DType::boolean) {
    throw TypeError("where: the condition is {}, not bool", condition.dtype());
  }
  return map<formulas::Where>("where", condition, then, otherwise);
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, const Operand& value) {
  // The value converts first, because promoting `x` to its type could round large integers.
  const Tensor fill =
      value.is_tensor() ? value.tensor().to(x.dtype()) : full({}, value, x.options());
  return where(mask, fill, x);
}

Tensor neg(const Tensor& x) { return map<formulas::Neg>("neg", x); }
Tensor sign(const Tensor& x) { return map<formulas::Sign>("sign", x); }
Tensor abs(const Tensor& x) { return map<formulas::Abs>("abs", x); }
Tensor square(const Tensor& x) { return map<formulas::Square>("square", x); }
Tensor floor(const Tensor& x) { return map<formulas::Floor>("floor", x); }
Tensor sqrt(const Tensor& x) { return map<formulas::Sqrt>("sqrt", x); }
Tensor rsqrt(const Tensor& x) { return map<formulas::Rsqrt>("rsqrt", x); }
Tensor exp(const Tensor& x) { return map<formulas::Exp>("exp", x); }
Tensor log(const Tensor& x) { return map<formulas::Log>("log", x); }
Tensor log1p(const Tensor& x) { return map<formulas::Log1p>("log1p", x); }
Tensor sin(const Tensor& x) { return map<formulas::Sin>("sin", x); }
Tensor cos(const Tensor& x) { return map<formulas::Cos>("cos", x); }
Tensor erf(const Tensor& x) { return map<formulas::Erf>("erf", x); }

Tensor tanh(const Tensor& x) { return map<formulas::Tanh>("tanh", x); }
Tensor sigmoid(const Tensor& x) { return map<formulas::Sigmoid>("sigmoid", x); }
Tensor relu(const Tensor& x) { return map<formulas::Relu>("relu", x); }
Tensor leaky_relu(const Tensor& x, double slope) {
  return map<formulas::LeakyRelu>("leaky_relu", x, slope);
}
Tensor silu(const Tensor& x) { return map<formulas::Silu>("silu", x); }
Tensor softplus(const Tensor& x) { return map<formulas::Softplus>("softplus", x); }
Tensor gelu(const Tensor& x) { return map<formulas::Gelu>("gelu", x); }
Tensor gelu_tanh(const Tensor& x) { return map<formulas::GeluTanh>("gelu_tanh", x); }

Tensor eq(const Operand& a, const Operand& b) { return map<formulas::Equal>("eq", a, b); }
Tensor ne(const Operand& a, const Operand& b) { return map<formulas::NotEqual>("ne", a, b); }
Tensor lt(const Operand& a, const Operand& b) { return map<formulas::Less>("lt", a, b); }
Tensor le(const Operand& a, const Operand& b) { return map<formulas::LessEqual>("le", a, b); }
Tensor gt(const Operand& a, const Operand& b) { return map<formulas::Less>("gt", b, a); }
Tensor ge(const Operand& a, const Operand& b) { return map<formulas::LessEqual>("ge", b, a); }
Tensor logical_and(const Operand& a, const Operand& b) {
  return map<formulas::And>("logical_and", a, b);
}
Tensor logical_or(const Operand& a, const Operand& b) {
  return map<formulas::Or>("logical_or", a, b);
}
Tensor logical_not(const Tensor& x) { return eq(x, 0); }
Tensor isnan(const Tensor& x) { return ne(x, x); }
Tensor isfinite(const Tensor& x) {
  return lt(abs(x.detach()), std::numeric_limits<double>::infinity());
}

}  // namespace troupe
