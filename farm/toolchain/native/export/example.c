/* Calls the model once, with zeros as its first input. In the exported folder:
 *
 *     cc -Iinclude src/example.c src/farm_model.c -ldl -o example && ./example .
 */
#include <stdio.h>
#include <stdlib.h>

#include "farm_model.h"

static void require(bool done) {
  if (done) return;
  fprintf(stderr, "%s\n", farm_error());
  exit(1);
}

int main(int count, char** arguments) {
  FarmModel* model = farm_open(count > 1 ? arguments[1] : ".");
  require(model != NULL);

  if (farm_input_count(model) > 0) {
    /* For another shape, take the input from farm_resize(model, NAME, RANK, SHAPE) instead. */
    DLTensor* input = farm_input(model, 0);
    void* data = calloc(1, farm_size(input) + 1); /* Your data goes here. */
    require(data != NULL && farm_write(input, data, farm_size(input)));
    free(data);
  }

  require(farm_call(model));

  for (int i = 0; i < farm_output_count(model); i++) {
    DLTensor* output = farm_output(model, i);
    size_t size = farm_size(output);
    float* values = malloc(size + 1);
    require(values != NULL && farm_read(output, values, size));
    printf("output %d has %zu bytes", i, size);
    if (farm_output_name(model, i) != NULL) printf(", is named %s", farm_output_name(model, i));
    if (size > 0 && output->dtype.code == kDLFloat && output->dtype.bits == 32) {
      printf(", and starts with %g", values[0]);
    }
    printf("\n");
    free(values);
  }
  farm_close(model);
  return 0;
}
