/* Runs an exported file on input files, and writes its outputs, which are floats, one after another. */
#include <stdio.h>
#include <stdlib.h>

#include "autoq.h"

static void stop(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static size_t values_in(const autoq_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
    return count;
}

/* The file has the rank and the sizes as int64, and then the values, which are int64 or float32. */
static autoq_tensor read_input(const char *path, autoq_tensor tensor) {
    FILE *file = fopen(path, "rb");
    int64_t rank;
    if (!file || fread(&rank, sizeof rank, 1, file) != 1 || rank != tensor.rank) stop("an input has another rank");
    if (fread(tensor.shape, sizeof(int64_t), rank, file) != (size_t)rank) stop("an input has no shape");
    const size_t bytes = values_in(&tensor) * (tensor.type == AUTOQ_INT64 ? 8 : 4);
    if (!(tensor.data = malloc(bytes)) || fread(tensor.data, 1, bytes, file) != bytes) stop("an input is cut short");
    fclose(file);
    return tensor;
}

int main(int argc, char **argv) {
    autoq_model *model;
    autoq_error error;
    if (argc < 3) stop("usage: answer model.autoq input...");
    if (autoq_open(argv[1], NULL, &model, &error)) stop(error.message);
    const autoq_info *info = autoq_describe(model);
    if (argc - 2 != info->input_count) stop("give a file for each input");

    autoq_tensor inputs[info->input_count], *outputs;
    for (int i = 0; i < info->input_count; i++) inputs[i] = read_input(argv[2 + i], info->inputs[i]);
    if (autoq_run(model, inputs, info->input_count, &outputs, &error)) stop(error.message);
    for (int i = 0; i < info->output_count; i++) fwrite(outputs[i].data, sizeof(float), values_in(outputs + i), stdout);
    autoq_release(outputs);
    autoq_close(model);
}
