// The kernels for levels of 8 bits. Any format can be unpacked to these.
#include "integer_kernel.h"

DEFINE_KERNEL(int8_table, TABLE, 32, BY_SCALES)
DEFINE_KERNEL(int8, 8, 32, BY_SCALES)
DEFINE_KERNEL(int8_by_16, 8, 16, BY_SCALES)
