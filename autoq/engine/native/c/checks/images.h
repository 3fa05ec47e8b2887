/* Checks of the jobs in jobs/images.h. check.h says how they are written. */
#pragma once
#include "../ops/images.h"
#include "parts.h"

static void check_quantization(Check *check, const Quantization *codes, int64_t rows, int64_t width) {
    const Matrix *to = &codes->to;
    const int64_t block = codes->rotation;
    if (block) REQUIRE(to->factor && block >= 16 && !(block & (block - 1)) && width % block == 0);
    if (codes->range == NOTED) {
        MAY_READ(to->factor, sizeof(float), {width, 1});
        WRITES(to->data, sizeof(float), {2 * rows, 1});
        return;
    }
    if (codes->range == MEASURED) {
        WRITES(to->scale, sizeof(float), {rows, 1});
        WRITES(to->zero, sizeof(int32_t), {rows, 1});
    }
    writes_matrix(check, to, rows, width);
}

static void check_normalize(Check *check, const Normalize *job) {
    const int64_t rows = job->rows.count, width = job->width;
    REQUIRE(!job->x.scale && job->kind <= RMS_NORM);
    check_rows(check, &job->rows);
    reads_matrix(check, &job->x, rows, width);
    check_norm(check, &job->norm, width);
    check_activation(check, &job->activation, width);
    NEEDS_SCRATCH(times(width, 2 * sizeof(float)));
    if (job->out) WRITES(job->out, sizeof(float), {rows, width}, {width, 1});
    for (int i = 0; i < LENGTH(job->codes) && job->codes[i].to.data; i++)
        check_quantization(check, &job->codes[i], rows, width);
}

static void check_fit_groups(Check *check, const Fit *job) {
    const int64_t groups = scales_of(&job->to, job->rows);
    READS(job->ranges, sizeof(float), {2 * job->rows, 1});
    WRITES(job->to.scale, sizeof(float), {groups, 1});
    WRITES(job->to.zero, sizeof(int32_t), {groups, 1});
    REQUIRE(job->to.qmax <= 255);
    ANY_VALUE(job->to.data);
    ANY_VALUE(job->to.factor);
}

static void check_sum(Check *check, const Sum *job) {
    READS(job->x, sizeof(float), {job->outer, job->outer_stride}, {job->count, job->stride}, {job->width, 1});
    const int64_t section_rows = times(job->outer, divide_up(job->count, SUM_SECTION));
    if (!job->out) {
        WRITES(job->sections, sizeof(float), {section_rows, job->width}, {job->width, 1});
        return;
    }
    MAY_READ(job->sections, sizeof(float), {section_rows, job->width}, {job->width, 1});
    WRITES(job->out, sizeof(float), {job->outer, job->width}, {job->width, 1});
}

CHECKING void check_stores(Check *check, const Stores *stores, int64_t rows, int64_t width) {
    REQUIRE(stores->each[0].to.data);
    for (int i = 0; i < LENGTH(stores->each) && stores->each[i].to.data; i++) {
        REQUIRE(stores->each[i].first + stores->each[i].count <= width);
        writes_matrix(check, &stores->each[i].to, rows, stores->each[i].count);
    }
}

CHECKING void check_by_channel(Check *check, const ByChannel *values, int64_t images, int64_t width) {
    MAY_READ(values->data, sizeof(float), {images, values->image_stride}, {width, 1});
}

CHECKING void check_affine(Check *check, const Affine *job) {
    const int64_t rows = times(job->images, job->pixels), width = job->width;
    REQUIRE(!job->x.scale && !job->other.scale && rows <= MOST_NUMBER);
    reads_matrix(check, &job->x, rows, width);
    if (job->other.data) reads_matrix(check, &job->other, rows, width);
    check_by_channel(check, &job->centre, job->images, width);
    check_by_channel(check, &job->gain, job->images, width);
    check_by_channel(check, &job->shift, job->images, width);
    check_by_channel(check, &job->variance, job->images, width);
    ANY_VALUE(job->eps);
    check_activation(check, &job->activation, width);
    check_stores(check, &job->stores, rows, width);
    NEEDS_SCRATCH(times(width, 4 * sizeof(float)));
}

/* The rows of a buffer of moments. */
CHECKING int64_t moment_rows(Check *check, int64_t images, int64_t pixels, int64_t section) {
    REQUIRE(section > 0 && times(images, pixels) <= MOST_NUMBER);
    return images * divide_up(pixels, section) * SECTION_MOMENTS;
}

CHECKING void check_measure_moments(Check *check, const Moments *job) {
    const int64_t rows = moment_rows(check, job->images, job->pixels, job->section), width = job->width;
    REQUIRE(!job->x.scale);
    reads_matrix(check, &job->x, job->images * job->pixels, width);
    WRITES(job->moments, sizeof(float), {rows, width}, {width, 1});
}

CHECKING void check_fit_group_norm(Check *check, const FitGroups *job) {
    const int64_t rows = moment_rows(check, job->images, job->pixels, job->section), width = job->width;
    REQUIRE(job->groups > 0 && width % job->groups == 0);
    ANY_VALUE(job->eps);
    READS(job->moments, sizeof(float), {rows, width}, {width, 1});
    MAY_READ(job->weight, sizeof(float), {width, 1});
    WRITES(job->centre, sizeof(float), {job->images, width}, {width, 1});
    WRITES(job->gain, sizeof(float), {job->images, width}, {width, 1});
}

/* Every tap's place is clamped to the input, whatever the settings. */
CHECKING void check_resample(Check *check, const Resample *job) {
    const int64_t axes = LENGTH(job->axes), channels = job->channels;
    int64_t inputs = job->images, outputs = job->images, taps = 1;
    REQUIRE(job->dims >= 1 && job->dims <= axes && job->sampling <= PAD_CIRCULAR);
    ANY_VALUE(job->fill);
    for (const SampledAxis *axis = job->axes; axis < job->axes + axes; axis++) {
        const bool is_used = axis >= job->axes + axes - job->dims, has_window = is_used && job->sampling == BY_WINDOW;
        REQUIRE(is_used ? axis->input > 0 && axis->output > 0 : axis->input == 1 && axis->output == 1);
        REQUIRE(!has_window || axis->dilation > 0);
        ANY_VALUE(axis->scale);
        inputs = times(inputs, axis->input);
        outputs = times(outputs, axis->output);
        if (has_window) taps = times(taps, MIN(axis->kernel, axis->input) + 1);
        if (job->sampling == BY_BINS) taps = times(taps, axis->input / axis->output + 1);
    }
    REQUIRE(inputs <= MOST_NUMBER && outputs <= MOST_NUMBER);
    const SampledAxis *across = job->axes + axes - 1;
    LOOPS(outputs, taps, channels);
    LOOPS(outputs / across->output, across->input, channels);
    if (job->dims > 1) NEEDS_SCRATCH(times(across->input, 4 * channels + VECTOR_BYTES) + across->output * 64);
    reads_matrix(check, &job->x, inputs, channels);
    check_stores(check, &job->stores, outputs, channels);
    REQUIRE(!job->x.scale || (job->stores.each[0].to.scale && job->stores.each[0].count == channels));
}

CHECKING void check_quantize_planes(Check *check, const QuantizePlanes *job) {
    const int64_t channels = job->channels, rows = times(job->images, job->pixels);
    REQUIRE(job->to.scale && job->to.stride == channels && rows <= MOST_NUMBER);
    READS(job->x, sizeof(float), {job->images, job->image_stride}, {channels, job->plane_stride}, {job->pixels, 1});
    writes_matrix(check, &job->to, rows, channels);
    NEEDS_SCRATCH(times(channels, CACHE_LINE));
}
