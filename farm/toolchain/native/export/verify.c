#include "verify.h"

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { APPROXIMATION_ROUNDINGS = 64, NOISE_SPREAD = 16, FLOOR_SHARE = 128 };
enum { HALF_FRACTION_BITS = 10, HALF_BIAS = 15, HALF_EXPONENTS = 31, HALF_SIGN = 0x8000 };
static const double kLeastLikely = 1e-6;

typedef struct {
  Array got, want;
  size_t count;
} Pair;

static double from_half(uint16_t bits) {
  int exponent = (bits >> HALF_FRACTION_BITS) & HALF_EXPONENTS;
  double fraction = ldexp(bits & ((1 << HALF_FRACTION_BITS) - 1), -HALF_FRACTION_BITS);
  double size = exponent == HALF_EXPONENTS ? (fraction > 0 ? NAN : INFINITY)
                : exponent == 0            ? ldexp(fraction, 1 - HALF_BIAS)
                                           : ldexp(1 + fraction, exponent - HALF_BIAS);
  return bits & HALF_SIGN ? -size : size;
}

#define AT(element) ((const element*)array.data)[i]

static int64_t integer_at(Array array, size_t i) {
  bool has_sign = array.type.code == kDLInt;
  switch (array.type.bits) {
    case 8:
      return has_sign ? AT(int8_t) : (int64_t)AT(uint8_t);
    case 16:
      return has_sign ? AT(int16_t) : (int64_t)AT(uint16_t);
    case 32:
      return has_sign ? AT(int32_t) : (int64_t)AT(uint32_t);
    default:
      return AT(int64_t);
  }
}

static double value_at(Array array, size_t i) {
  if (array.type.code != kDLFloat) {
    return array.type.code == kDLInt ? (double)integer_at(array, i) : (double)(uint64_t)integer_at(array, i);
  }
  return array.type.bits == 16 ? from_half(AT(uint16_t)) : array.type.bits == 32 ? AT(float) : AT(double);
}

static double error_at(const Pair* pair, size_t i) {
  double got = value_at(pair->got, i), want = value_at(pair->want, i);
  return got == want ? 0 : fabs(got - want);
}

static double size_at(const Pair* pair, size_t i) {
  double size = fabs(value_at(pair->want, i));
  return isfinite(size) ? size : 0;
}

static bool refuse(const Pair* pair, size_t i, Verdict* verdict) {
  snprintf(verdict->problem, sizeof verdict->problem, "value %zu is %.6g instead of %.6g", i,
           value_at(pair->got, i), value_at(pair->want, i));
  return false;
}

static bool verify_cosine(const Pair* pair, double least, Verdict* verdict) {
  double product = 0, ours = 0, theirs = 0;
  for (size_t i = 0; i < pair->count; i++) {
    double got = value_at(pair->got, i), want = value_at(pair->want, i);
    if (!isfinite(want)) continue;
    product += got * want;
    ours += got * got;
    theirs += want * want;
  }
  double cosine = ours * theirs > 0 ? product / sqrt(ours * theirs) : 0;
  snprintf(verdict->problem, sizeof verdict->problem, "its cosine is %.6g, below %g", cosine, least);
  return cosine >= least;
}

/* Whether the wrong values are large sums that happen to be near zero, and carry those sums' rounding. */
static bool cancelled(const Pair* pair, double worst, size_t wrong, double tolerance) {
  double noise = 0, by_chance = 0;
  for (size_t i = 0; i < pair->count; i++) {
    if (size_at(pair, i) > worst / tolerance && error_at(pair, i) > 0) {
      noise = fmax(noise, error_at(pair, i));
      by_chance += worst / tolerance / size_at(pair, i);
    }
  }
  return noise >= worst / NOISE_SPREAD && by_chance >= kLeastLikely && (double)wrong <= 3 * by_chance + 3;
}

static bool verify_each(const Pair* pair, const Rule* rule, Verdict* verdict) {
  double tolerance = rule->tolerance, squares = 0, largest = 0;
  for (size_t i = 0; i < pair->count; i++) {
    double size = size_at(pair, i);
    squares += size * size;
    if (error_at(pair, i) > 0 || size <= 1) largest = fmax(largest, size);
  }
  double mean_size = sqrt(squares / (double)pair->count), cap = fmin(1, mean_size);
  bool is_half = pair->got.type.code == kDLFloat && pair->got.type.bits == 16;
  double rounding = APPROXIMATION_ROUNDINGS * (is_half ? ldexp(1, -HALF_FRACTION_BITS) : FLT_EPSILON);
  double least = fmin(fmax(tolerance / FLOOR_SHARE, rounding), tolerance) * fmin(largest, cap);
  double margin = fmax(tolerance * fmin(rule->scale, cap), least);

  size_t wrong = 0, worst = 0;
  bool all_near = tolerance > 0;
  for (size_t i = 0; i < pair->count; i++) {
    double beyond = error_at(pair, i) - tolerance * size_at(pair, i);
    if (beyond > margin && (wrong++ == 0 || error_at(pair, i) > error_at(pair, worst))) worst = i;
    all_near = all_near && beyond <= tolerance * mean_size;
  }
  return wrong == 0 || (all_near && cancelled(pair, error_at(pair, worst), wrong, tolerance)) ||
         refuse(pair, worst, verdict);
}

bool verify(Array got, Array want, size_t count, const Rule* rule, Verdict* verdict) {
  const Pair pair = {got, want, count};
  bool exact = got.type.code != kDLFloat && want.type.code != kDLFloat;
  verdict->largest_error = 0;
  for (size_t i = 0; i < count; i++) {
    if (exact ? integer_at(got, i) != integer_at(want, i) : !isfinite(error_at(&pair, i))) {
      return refuse(&pair, i, verdict);
    }
    verdict->largest_error = fmax(verdict->largest_error, error_at(&pair, i));
  }
  if (verdict->largest_error == 0) return true;
  return isnan(rule->least_cosine) ? verify_each(&pair, rule, verdict)
                                   : verify_cosine(&pair, rule->least_cosine, verdict);
}

static double signed_error_at(const Pair* pair, size_t i) {
  double got = value_at(pair->got, i), want = value_at(pair->want, i);
  return got == want ? 0 : got - want;
}

/* The root mean square of the mean errors of `length` slices, each in runs of `run` values. */
static double typical_shift(const Pair* pair, size_t length, size_t run) {
  double squares = 0;
  for (size_t slice = 0; slice < length; slice++) {
    double sum = 0;
    for (size_t start = slice * run; start < pair->count; start += length * run) {
      for (size_t i = start; i < start + run; i++) sum += signed_error_at(pair, i);
    }
    squares += pow(sum * length / pair->count, 2);
  }
  return sqrt(squares / length);
}

static bool within(double figure, const char* title, char** limits, Verdict* verdict) {
  double limit = strtod(*limits, limits);
  if (figure <= limit) return true;
  snprintf(verdict->problem, PROBLEM_SIZE, "its %s is %.3g, where rounding explains %.3g", title, figure, limit);
  return false;
}

bool verify_noise(Array got, Array want, const int64_t* shape, int rank, const char* limits, Verdict* verdict) {
  Pair pair = {got, want, 1};
  for (int axis = 0; axis < rank; axis++) pair.count *= (size_t)shape[axis];
  verdict->largest_error = 0;
  for (size_t i = 0; i < pair.count; i++) {
    if (!isfinite(signed_error_at(&pair, i))) return refuse(&pair, i, verdict);
    verdict->largest_error = fmax(verdict->largest_error, fabs(signed_error_at(&pair, i)));
  }
  char* rest = (char*)limits;
  if (!within(verdict->largest_error, "largest error", &rest, verdict)) return false;
  if (!within(typical_shift(&pair, pair.count, 1), "typical error", &rest, verdict)) return false;
  size_t run = pair.count;
  for (int axis = 0; axis < rank; axis++) {
    run /= (size_t)shape[axis];
    if (!within(typical_shift(&pair, (size_t)shape[axis], run), "typical shift", &rest, verdict)) return false;
  }
  return true;
}
