// The kernels for levels of 8 bits. Any format can be unpacked to these.
#include "integer_kernel.h"

DEFINE_KERNEL(int8_table_kernel, TABLE, 32, BY_SCALES)
DEFINE_KERNEL(int8_kernel, 8, 32, BY_SCALES)
DEFINE_KERNEL(int8_by_16_kernel, 8, 16, BY_SCALES)
