/* A DUET forecaster, compiled by duet-export: C11 with the vector extensions of GCC and Clang.
 *
 *   cc -O3 -march=native -c duet.c
 *
 * Never add -ffast-math, which drops the checks for absent and bad values.
 *
 * A library that must run on any processor of its kind is built in parts. The model is compiled
 * once for each set of instructions, with KERNEL_ONLY and with KERNEL set to that kernel's name.
 * Everything else is compiled once with CHOOSE_KERNEL, and picks a kernel when it first runs.
 */
#include "duet.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "generated_sizes.h"
#include "model.h"

#ifdef CHOOSE_KERNEL
#include "dispatch.h"
#else
#include "forecast.h"
#endif

#ifndef KERNEL_ONLY
#include "generated_constants.h"
#include "calendar.h"
#include "interface.h"
#endif
