#pragma once

// Tensors and every operation on them. `Tensor` says what all of them throw, and on which threads
// they may be called.

#include "troupe/tensor/attention.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/elementwise.hpp"
#include "troupe/tensor/indexing.hpp"
#include "troupe/tensor/losses.hpp"
#include "troupe/tensor/matmul.hpp"
#include "troupe/tensor/normalization.hpp"
#include "troupe/tensor/precision.hpp"
#include "troupe/tensor/random.hpp"
#include "troupe/tensor/rearranging.hpp"
#include "troupe/tensor/reductions.hpp"
#include "troupe/tensor/sorting.hpp"
#include "troupe/tensor/spatial.hpp"
#include "troupe/tensor/spectral.hpp"
#include "troupe/tensor/tensor.hpp"
