// All the kernels as one unit, since nvcc reads the headers anew for each file and architecture.

#include "kernels/attention.cu"
#include "kernels/condition.cu"
#include "kernels/copy.cu"
#include "kernels/cross_entropy.cu"
#include "kernels/dense_map.cu"
#include "kernels/indexing.cu"
#include "kernels/integer_matmul.cu"
#include "kernels/map.cu"
#include "kernels/norm.cu"
#include "kernels/optimizer.cu"
#include "kernels/random.cu"
#include "kernels/reduce.cu"
