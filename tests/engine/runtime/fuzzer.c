/* Damages exported files, opens them, and runs those that open or has them generate.
 *
 *     fuzzer FIRST COUNT SETS FILE...
 *
 * SETS are instruction sets, with commas between. Each case depends on its number alone. A case either leaves the
 * checksums wrong, and must then be refused or give the right answers; or it makes them right again.
 */
#define _GNU_SOURCE
#include <autoq.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

enum { DESCRIPTION_START = 4, CHECKSUM = 6 }; /* words of the header */
enum { MEMORY_LIMIT = 1 << 18, MOST_SECONDS = 20, MOST_INPUT_VALUES = 1 << 14 };
#define LENGTH(array) ((int64_t)(sizeof(array) / sizeof((array)[0])))

typedef struct {
    int64_t *words, bytes;
    int64_t description, end;   /* in words */
    int64_t arrays, array_count; /* the table's first word; each has a start, bytes and a checksum */
} Original;

static uint64_t state;
static char case_text[32];
static long long generations;

static uint64_t random_bits(void) { /* SplitMix64 */
    uint64_t z = state += 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

static int64_t below(int64_t count) { return random_bits() % count; }

static void name_the_case(int signal_number) {
    if (write(2, case_text, strlen(case_text)) < 0) _exit(2);
    _exit(1);
}

static void stop(const char *why) {
    fprintf(stderr, "%s\n", why);
    name_the_case(0);
}

static Original read_original(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END)) stop(path);
    Original original = {.bytes = ftell(file)};
    rewind(file);
    if (posix_memalign((void **)&original.words, 64, original.bytes) || !fread(original.words, original.bytes, 1, file))
        stop(path);
    fclose(file);
    original.description = original.words[DESCRIPTION_START] / 8;
    original.end = original.bytes / 8;
    original.arrays = original.description + 1 + original.words[original.description] + 1; /* after the notes */
    original.array_count = original.words[original.arrays - 1];
    return original;
}

/* Most words of a job are zero, so one that is not is preferred. */
static int64_t some_word(const Original *original) {
    int64_t at = 0;
    for (int tries = below(4) ? 20 : 1; tries > 0 && !(at && original->words[at]); tries--)
        at = original->description + below(original->end - original->description);
    return at;
}

static int64_t changed(int64_t old, const Original *original) {
    static const int64_t extremes[] = {-1,        255,       256,       1 << 16,   1 << 24,   1 << 28,
                                       INT32_MAX, INT32_MIN, 1LL << 32, 1LL << 62, INT64_MAX, INT64_MIN};
    switch (below(10)) {
        case 0: return (uint64_t)old + 1;
        case 1: return (uint64_t)old - 1;
        case 2: return (uint64_t)old * 2;
        case 3: return old / 2;
        case 4: return 0;
        case 5: return (uint64_t)old + 4 * (below(33) - 16);
        case 6: return below(below(2) ? 8 : 80);
        case 7: return original->words[some_word(original)];
        case 8: return old ^ (uint64_t)1 << below(64);
        default: return extremes[below(LENGTH(extremes))];
    }
}

static void change_array(int64_t *words, const Original *original) {
    const int64_t entry = original->arrays + 3 * below(original->array_count);
    const int64_t bytes = original->words[entry + 1];
    char *array = (char *)words + original->words[entry];
    if (bytes < 4) return;
    /* A panel's own figures are at its end. */
    const int64_t near_the_end = bytes / 4 - 1 - below(bytes < 128 ? bytes / 4 : 32);
    int32_t *value = (int32_t *)array + (below(2) ? below(bytes / 4) : near_the_end);
    *value = below(2) ? changed(*value, original) : (int32_t)random_bits();
    words[entry + 2] = autoq_checksum(0, array, bytes);
}

static void change_under_right_checksums(int64_t *words, const Original *original) {
    for (int changes = below(3) ? 1 : 2 + below(4); changes > 0; changes--) {
        const int64_t choice = below(40), at = choice ? some_word(original) : 1 + below(CHECKSUM - 1);
        if (choice >= 35) {
            change_array(words, original);
        } else if (choice == 34) {
            const int64_t from = some_word(original), room = original->end - (at > from ? at : from);
            memmove(words + at, words + from, 8 * (1 + below(room < 12 ? room : 12)));
        } else {
            words[at] = changed(words[at], original);
        }
    }
    const uint32_t of_header = autoq_checksum(0, words, 8 * CHECKSUM);
    const int64_t bytes = 8 * (original->end - original->description);
    words[CHECKSUM] = autoq_checksum(of_header, words + original->description, bytes);
}

/* So that the sanitizer sees a read past a weight's end, which would still be within the file. */
static void poison_padding(const int64_t *words, const Original *original) {
#ifdef __SANITIZE_ADDRESS__
    const bool has_same_table = !memcmp(words + original->description, original->words + original->description, 8) &&
                                !memcmp(words, original->words, 8 * CHECKSUM);
    const int64_t *table = original->words + original->arrays, *own = words + original->arrays;
    for (int64_t i = 0; i < 3 * original->array_count; i += 3)
        if (!has_same_table || own[i] != table[i] || own[i + 1] != table[i + 1]) return;
    for (int64_t i = 0; i < 3 * original->array_count; i += 3)
        __asan_poison_memory_region((const char *)words + table[i] + table[i + 1], -table[i + 1] & 63);
#endif
}

/* Inputs that the model most likely takes. Returns its status, and a checksum of its outputs. */
static autoq_status run_once(autoq_model *model, uint32_t *checksum) {
    static const int item_bytes[] = {4, 8, 4, 1, 1, 1};
    const autoq_info *info = autoq_describe(model);
    const int64_t varying[] = {1 + below(3), 1 + below(9), 3 + below(9), 3 + below(9), 2, 2, 2, 2};
    const bool has_zeros = below(2), is_wild = !below(16);
    autoq_tensor inputs[info->input_count + 1], *outputs;
    for (int i = 0; i < info->input_count; i++) {
        autoq_tensor *input = inputs + i;
        *input = info->inputs[i];
        int64_t values = 1;
        for (int axis = 0; axis < input->rank; axis++) {
            if (input->shape[axis] < 0) input->shape[axis] = varying[axis];
            if (values * input->shape[axis] > MOST_INPUT_VALUES) input->shape[axis] = 1;
            values *= input->shape[axis];
        }
        input->data = malloc(values * item_bytes[input->type]);
        for (int64_t at = 0; at < values; at++) {
            const int64_t number = is_wild ? (int64_t)random_bits() >> below(64) : !has_zeros + below(4);
            const float real = number - 1.5f;
            const void *value = input->type == AUTOQ_FLOAT32 ? (const void *)&real : &number;
            memcpy((char *)input->data + at * item_bytes[input->type], value, item_bytes[input->type]);
        }
    }
    autoq_error error;
    const autoq_status status = autoq_run(model, inputs, info->input_count, &outputs, &error);
    if (status && (error.status != status || !error.message[0])) stop("a failure has no message");
    *checksum = 0;
    for (int i = 0; !status && i < info->output_count; i++) {
        int64_t bytes = item_bytes[outputs[i].type];
        for (int axis = 0; axis < outputs[i].rank; axis++) bytes *= outputs[i].shape[axis];
        *checksum = autoq_checksum(*checksum, outputs[i].data, bytes);
    }
    autoq_release(outputs);
    for (int i = 0; i < info->input_count; i++) free(inputs[i].data);
    return status;
}

/* As `run_once` does, with any kind of choice. */
static autoq_status generate_once(autoq_model *model, uint32_t *checksum) {
    enum { MOST_ROWS = 3, MOST_TOKENS = 9 };
    const int64_t rows = 1 + below(MOST_ROWS), length = 1 + below(MOST_TOKENS), padding = below(2) * below(length);
    int64_t ids[MOST_ROWS * MOST_TOKENS], is_real[MOST_ROWS * MOST_TOKENS];
    for (int64_t at = 0; at < rows * length; at++) {
        ids[at] = below(200) ? below(16) : (int64_t)random_bits() >> below(64);
        is_real[at] = at >= padding;
    }
    const autoq_tensor prompts = {.type = AUTOQ_INT64, .rank = 2, .shape = {rows, length}, .data = ids};
    autoq_tensor mask = prompts, *tokens;
    mask.data = is_real;
    autoq_generation options = {.max_new_tokens = 1 + below(12), .seed = random_bits()};
    options.min_new_tokens = below(2) * below(12);
    if (below(4)) options.num_beams = below(4);
    else options.top_k = 1 + below(5);
    autoq_error error;
    const autoq_status status = autoq_generate(model, &prompts, below(4) ? &mask : NULL, &options, &tokens, &error);
    if (status && (tokens || error.status != status || !error.message[0])) stop("a failure has tokens, or no message");
    *checksum = status ? 0 : autoq_checksum(0, tokens->data, tokens->shape[0] * tokens->shape[1] * sizeof(int64_t));
    autoq_release(tokens);
    generations += !status;
    return status;
}

static autoq_status use_once(autoq_model *model, uint32_t *checksum) {
    const bool generates = !autoq_describe(model)->why_no_generation && below(8);
    return generates ? generate_once(model, checksum) : run_once(model, checksum);
}

static void require_the_same_answers(autoq_model *model, const Original *original, const autoq_options *options) {
    autoq_model *sound;
    if (autoq_open_memory(original->words, original->bytes, options, &sound, NULL)) stop("an original does not open");
    const uint64_t before = state;
    uint32_t found, expected;
    const autoq_status status = use_once(model, &found);
    state = before;
    if (use_once(sound, &expected) != status || found != expected) stop("a damaged file gives another answer");
    autoq_close(sound);
}

int main(int count, char **arguments) {
    const int64_t first = atoll(arguments[1]), cases = atoll(arguments[2]), original_count = count - 4;
    const char *sets[8];
    int set_count = 0;
    for (char *name = strtok(arguments[3], ","); name && set_count < LENGTH(sets); name = strtok(NULL, ","))
        sets[set_count++] = name;
    Original originals[original_count];
    for (int i = 0; i < original_count; i++) originals[i] = read_original(arguments[4 + i]);
    const int fatal[] = {SIGABRT, SIGALRM,
#ifndef __SANITIZE_ADDRESS__ /* which reports these itself, and then aborts */
                         SIGSEGV, SIGBUS, SIGFPE
#endif
    };
    for (int i = 0; i < LENGTH(fatal); i++) signal(fatal[i], name_the_case);

    long long refused = 0, ran = 0, harmless = 0;
    for (int64_t number = first; number < first + cases; number++) {
        snprintf(case_text, sizeof case_text, "in case %lld\n", (long long)number);
        alarm(MOST_SECONDS);
        state = number * 0xD1B54A32D192ED03u;
        const Original *original = originals + below(original_count);
        const autoq_options options = {below(64) ? 1 : 2, MEMORY_LIMIT, sets[below(set_count)]};
        const int64_t kind = below(20), bytes = kind == 0 ? below(original->bytes) : original->bytes;
        const bool has_right_checksums = kind >= 3;
        int64_t *words;
        if (posix_memalign((void **)&words, 64, bytes + !bytes)) stop("out of memory");
        memcpy(words, original->words, bytes);
        if (has_right_checksums) change_under_right_checksums(words, original);
        else if (kind) ((char *)words)[below(bytes)] ^= 1 << below(8);
        if (kind) poison_padding(words, original);

        autoq_model *model;
        autoq_error error;
        uint32_t checksum;
        if (autoq_open_memory(words, bytes, &options, &model, &error)) {
            if (model || !error.message[0]) stop("a failure has a model, or no message");
            refused++;
        } else if (has_right_checksums) {
            ran += !use_once(model, &checksum);
        } else {
            require_the_same_answers(model, original, &options);
            harmless++;
        }
        autoq_close(model);
        free(words);
    }
    for (int i = 0; i < original_count; i++) free(originals[i].words);
    printf("{\"files\": %lld, \"refused\": %lld, \"ran\": %lld, \"harmless\": %lld, \"generations\": %lld}\n",
           (long long)cases, refused, ran, harmless, generations);
    return 0;
}
