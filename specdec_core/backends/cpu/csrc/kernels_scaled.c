// The kernels for levels of up to 6 bits with a float scale for each group, such as Q4_0, GPTQ and MXFP4.
#include "integer_kernel.h"

DEFINE_KERNEL(int4_kernel, 4, 32, BY_SCALES)
DEFINE_KERNEL(int5_kernel, 5, 32, BY_SCALES)
DEFINE_KERNEL(int6_kernel, 6, 32, BY_SCALES)
DEFINE_KERNEL(unpacked_int6_kernel, UNPACKED, 32, BY_SCALES)
