/* A DUET forecaster, compiled by duet-export: C11 with the vector extensions of GCC and Clang.
 *
 *   cc -O3 -march=native -c duet.c
 *
 * Never add -ffast-math, which drops the checks for bad values. An x86-64 library that must run
 * anywhere is built in parts: once with KERNEL_ONLY and a KERNEL name for each set of instructions,
 * and once with CHOOSE_KERNEL for the rest.
 */
#include "duet.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "sizes.h"
#include "model.h"

#ifndef CHOOSE_KERNEL
#include "forecast.h"
#else
#include "dispatch.h"
#endif

#ifndef KERNEL_ONLY
#include "weights.h"
#include "calendar.h"
#include "interface.h"
#endif
