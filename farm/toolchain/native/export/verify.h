/* The rule of farm/measure/verify.py, for a device without Python. A test holds the two to one verdict. */
#ifndef FARM_VERIFY_H
#define FARM_VERIFY_H

#include <dlpack/dlpack.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct {
  const void* data;
  DLDataType type;
} Array;

typedef struct {
  double tolerance;
  double least_cosine; /* In place of the tolerance, unless it is NaN. */
  double scale;        /* Of the smallest expected values. */
} Rule;

enum { PROBLEM_SIZE = 256 };

typedef struct {
  double largest_error;
  char problem[PROBLEM_SIZE];
} Verdict;

bool verify(Array got, Array want, size_t count, const Rule* rule, Verdict* verdict);

/* For an output that `verify` refused, of a model that rounds coarsely. `limits` is a line of numbers. */
bool verify_noise(Array got, Array want, const int64_t* shape, int rank, const char* limits, Verdict* verdict);

#endif
