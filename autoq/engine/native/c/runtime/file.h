/* Reads model.autoq, and trusts none of it. docs/engine-file.md has the format and the limits. */
#pragma once
#include <setjmp.h>
#include <sys/mman.h>

#include "model.h"

#define MAGIC "autoq\r\n" /* with its zero, eight bytes that a conversion of line ends would change */

enum {
    FORMAT_VERSION = 2,
    MOST_DESCRIPTION_WORDS = 1 << 25,
    MOST_ARRAYS = 1 << 20,
    MOST_PACKINGS = 8,
    MOST_MATRIX_INPUTS = 1 << 23, /* so that an output's total weight fits in 32 bits */
    MOST_TENSORS = 1024,
    MOST_BRANCHES = 64, /* of each kind */
    BRANCH_KINDS = 3,
};

typedef struct {
    char magic[8];
    int64_t version, engine_build, file_bytes, description_start, description_words;
    int64_t checksum; /* of the fields above, and then the description */
} FileHeader;

typedef struct {
    int64_t start, bytes, checksum;
} StoredArray;

enum { PACKED_DATA, PACKED_FIRST_EXCESS, PACKED_EXCESS, PACKED_EXCESS_INPUT, PACKED_ARRAYS };

typedef struct {
    Packed packed;
    Memory arrays[PACKED_ARRAYS];
} PackedMatrix;

typedef struct {
    autoq_model *model;
    autoq_error *error;
    jmp_buf refused;
    const char *file;
    int64_t file_bytes;
    int64_t *next, *end; /* in the model's own copy of the description */
    const StoredArray *arrays;
    int64_t array_count;
    bool *is_summed;
    PackedMatrix *matrices;
    int64_t matrix_count, repacked_bytes;
    void *scratch; /* freed however the reading ends */
} Reader;

__attribute__((noreturn, format(printf, 3, 4))) static void refuse_file(Reader *reader, autoq_status status,
                                                                        const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    report_list(reader->error, status, format, arguments);
    va_end(arguments);
    longjmp(reader->refused, 1);
}

#define DAMAGED(reader, ...) refuse_file(reader, AUTOQ_BAD_FILE, "the file is damaged: " __VA_ARGS__)

/* Zeros, aligned to a cache line, that last as long as the model. */
static void *allocate(Reader *reader, int64_t count, int64_t item_bytes) {
    Allocation *allocation = calloc(1, sizeof(Allocation) + CACHE_LINE + count * item_bytes);
    if (!allocation) refuse_file(reader, AUTOQ_NO_MEMORY, "out of memory");
    allocation->next = reader->model->allocations;
    reader->model->allocations = allocation;
    return aligned_up(allocation->bytes);
}

static int64_t *take_words(Reader *reader, int64_t count, const char *what) {
    if (count > reader->end - reader->next) DAMAGED(reader, "its description ends within %s", what);
    reader->next += count;
    return reader->next - count;
}

static int64_t take_number(Reader *reader, int64_t least, int64_t most, const char *what) {
    const int64_t number = *take_words(reader, 1, what);
    if (number < least || number > most)
        DAMAGED(reader, "%s is %lld, and must be from %lld to %lld", what, (long long)number, (long long)least,
                (long long)most);
    return number;
}

/* Of things that take at least a word each, so that a short file cannot ask for much memory. */
static int64_t take_count(Reader *reader, int64_t least, int64_t most, const char *what) {
    return take_number(reader, least, MIN(most, reader->end - reader->next), what);
}

static const char *take_text(Reader *reader, const char *what) {
    const int64_t words = take_count(reader, 1, MOST_DESCRIPTION_WORDS, what);
    const char *text = (const char *)take_words(reader, words, what);
    if (text[words * sizeof(int64_t) - 1]) DAMAGED(reader, "%s has no end", what);
    return text;
}

static void read_header(Reader *reader) {
    FileHeader header;
    if (reader->file_bytes < (int64_t)sizeof header.magic || memcmp(reader->file, MAGIC, sizeof header.magic))
        refuse_file(reader, AUTOQ_BAD_FILE, "the file is not a model that autoq has exported");
    if (reader->file_bytes < (int64_t)sizeof header) DAMAGED(reader, "it ends within its header");
    memcpy(&header, reader->file, sizeof header);
    if (header.version != FORMAT_VERSION)
        refuse_file(reader, AUTOQ_BAD_FILE, "the file has format %lld, and this runtime reads format %d; use the "
                    "runtime that it was exported with", (long long)header.version, FORMAT_VERSION);
    if (header.file_bytes != reader->file_bytes)
        DAMAGED(reader, "it has %lld bytes, and was written with %lld", (long long)reader->file_bytes,
                (long long)header.file_bytes);
    if (header.description_words < 0 || header.description_words > MOST_DESCRIPTION_WORDS)
        DAMAGED(reader, "its description is longer than the limit of %d words", MOST_DESCRIPTION_WORDS);
    const int64_t bytes = header.description_words * sizeof(int64_t);
    if (header.description_start < (int64_t)sizeof header || header.description_start != reader->file_bytes - bytes)
        DAMAGED(reader, "its description is not at its end");

    reader->next = memcpy(allocate(reader, bytes, 1), reader->file + header.description_start, bytes);
    reader->end = reader->next + header.description_words;
    const uint32_t of_header = autoq_checksum(0, &header, offsetof(FileHeader, checksum));
    if (header.checksum != autoq_checksum(of_header, reader->next, bytes))
        DAMAGED(reader, "its description does not match its checksum");
    if (header.engine_build != reader->model->engine.build)
        refuse_file(reader, AUTOQ_BAD_FILE, "the file is for another build of the engine; use the runtime that it "
                    "was exported with");
    reader->file_bytes = header.description_start;
}

static void read_arrays(Reader *reader) {
    reader->array_count = take_count(reader, 0, MOST_ARRAYS, "the number of arrays");
    reader->arrays = (const StoredArray *)take_words(reader, reader->array_count * WORDS_OF(StoredArray), "the arrays");
    reader->is_summed = allocate(reader, reader->array_count, sizeof(bool));
    for (int64_t i = 0, end = sizeof(FileHeader); i < reader->array_count; i++) {
        const StoredArray array = reader->arrays[i];
        if (array.start < end || array.start % CACHE_LINE || array.bytes < 0 ||
            array.bytes > reader->file_bytes - array.start)
            DAMAGED(reader, "array %lld is out of place", (long long)i);
        end = array.start + array.bytes;
    }
}

/* They stay in the system's cache, and come back when they are read. */
static void unmap_pages(const Reader *reader, Memory memory) {
    if (!reader->model->mapping.start) return; /* the caller's own memory would be lost */
    const int64_t into_page = (uintptr_t)memory.start % sysconf(_SC_PAGESIZE);
    madvise(memory.start - into_page, memory.bytes + into_page, MADV_DONTNEED);
}

/* Calls read few rows of a large table, so the process does not hold on to such an array for its checksum's sake. */
static uint32_t checksum_of(const Reader *reader, Memory memory, bool may_be_a_table) {
    enum { PIECE_BYTES = 4 << 20 };
    uint32_t checksum = 0;
    for (int64_t at = 0; at < memory.bytes; at += PIECE_BYTES) {
        const Memory piece = {memory.start + at, MIN(PIECE_BYTES, memory.bytes - at)};
        checksum = autoq_checksum(checksum, piece.start, piece.bytes);
        if (may_be_a_table && memory.bytes > PIECE_BYTES) unmap_pages(reader, piece);
    }
    return checksum;
}

/* Only an array that is used is summed, so the other instruction sets' weights are never read. */
static Memory take_array(Reader *reader, bool may_be_a_table) {
    const int64_t number = take_number(reader, 0, reader->array_count - 1, "an array's number");
    const StoredArray array = reader->arrays[number];
    const Memory memory = {(char *)reader->file + array.start, array.bytes};
    if (!reader->is_summed[number] && checksum_of(reader, memory, may_be_a_table) != array.checksum)
        DAMAGED(reader, "the weights from byte %lld do not match their checksum", (long long)array.start);
    reader->is_summed[number] = true;
    return memory;
}

static void lay_out_matrix(const Engine *engine, PackedMatrix *matrix) {
    Packed *packed = &matrix->packed;
    for (int i = PACKED_EXCESS; i < PACKED_ARRAYS; i++)
        if (!matrix->arrays[i].bytes) matrix->arrays[i].start = NULL;
    packed->depth = engine->packed_depth(packed->inputs, packed->bits);
    packed->bytes = engine->panel_bytes(packed->depth, packed->group, packed->bits);
    packed->data = (int8_t *)matrix->arrays[PACKED_DATA].start;
    packed->first_excess = (int64_t *)matrix->arrays[PACKED_FIRST_EXCESS].start;
    packed->excess = (int8_t *)matrix->arrays[PACKED_EXCESS].start;
    packed->excess_input = (int32_t *)matrix->arrays[PACKED_EXCESS_INPUT].start;
}

static Memory allocate_for_packing(Reader *reader, int64_t bytes) {
    reader->repacked_bytes += bytes;
    /* Padding makes a small matrix many times larger, but only a file that lists one over and over gets this far. */
    if (reader->repacked_bytes / 64 > reader->file_bytes) DAMAGED(reader, "it lists more weights than it holds");
    return (Memory){allocate(reader, bytes, 1), bytes};
}

/* From the packing of `source` to that of the model's engine, in memory of the model's own. */
static void repack(Reader *reader, const Engine *source, PackedMatrix *matrix) {
    const Engine *engine = &reader->model->engine;
    Packed *packed = &matrix->packed;
    Memory *arrays = matrix->arrays;
    const PackedBytes bytes = {arrays[0].bytes, arrays[1].bytes, arrays[2].bytes, arrays[3].bytes};
    const char *fault = source->fault_in_packed(packed, &bytes);
    if (fault) DAMAGED(reader, "some packed weights %s", fault);
    free(reader->scratch);
    int8_t *rows = reader->scratch = malloc(arrays[PACKED_DATA].bytes + 1); /* packing makes nothing smaller */
    if (!rows) refuse_file(reader, AUTOQ_NO_MEMORY, "out of memory");
    source->unpack(packed, rows, packed->inputs);
    unmap_pages(reader, arrays[PACKED_DATA]);

    const int64_t columns = engine->panel_outputs(packed->bits), panels = divide_up(packed->outputs, columns);
    const int64_t depth = engine->packed_depth(packed->inputs, packed->bits);
    const int64_t panel_bytes = engine->panel_bytes(depth, packed->group, packed->bits);
    arrays[PACKED_DATA] = allocate_for_packing(reader, panels * panel_bytes);
    arrays[PACKED_FIRST_EXCESS] = allocate_for_packing(reader, (panels + 1) * sizeof(int64_t));
    arrays[PACKED_EXCESS] = arrays[PACKED_EXCESS_INPUT] = (Memory){0};
    lay_out_matrix(engine, matrix);
    const int64_t steps = engine->pack(packed, rows, packed->inputs, packed->qmax);
    if (!steps) return;
    arrays[PACKED_EXCESS] = allocate_for_packing(reader, steps * 4 * columns);
    arrays[PACKED_EXCESS_INPUT] = allocate_for_packing(reader, steps * sizeof(int32_t));
    lay_out_matrix(engine, matrix);
    engine->pack(packed, rows, packed->inputs, packed->qmax);
}

/* The first packing is one that every CPU of the platform can unpack. */
static void read_matrices(Reader *reader) {
    autoq_model *model = reader->model;
    const int64_t packings = take_count(reader, 1, MOST_PACKINGS, "the number of packings");
    const char *names[MOST_PACKINGS];
    int64_t chosen = 0;
    for (int64_t i = 0; i < packings; i++) {
        names[i] = take_text(reader, "an instruction set's name");
        if (!strcmp(names[i], model->engine.name)) chosen = i;
    }
    reader->matrix_count = take_count(reader, 0, MOST_ARRAYS, "the number of matrices");
    reader->matrices = allocate(reader, reader->matrix_count, sizeof(PackedMatrix));
    model->info.shares_weights = !reader->matrix_count || !strcmp(names[chosen], model->engine.name);
    Engine source = model->engine;
    if (!model->info.shares_weights) {
        if (load_engine(names[chosen], &source, reader->error)) longjmp(reader->refused, 1);
        if (source.build != model->engine.build)
            refuse_file(reader, AUTOQ_UNSUPPORTED, "the library for %s is of another build", source.name);
    }

    for (PackedMatrix *matrix = reader->matrices; matrix < reader->matrices + reader->matrix_count; matrix++) {
        matrix->packed.outputs = take_number(reader, 0, INT32_MAX, "a matrix's number of outputs");
        matrix->packed.inputs = take_number(reader, 1, MOST_MATRIX_INPUTS, "a matrix's number of inputs");
        matrix->packed.group = take_number(reader, 0, MOST_MATRIX_INPUTS, "a matrix's group");
        matrix->packed.bits = take_number(reader, matrix->packed.group ? 4 : 8, matrix->packed.group ? 5 : 8,
                                          "a matrix's number of bits");
        matrix->packed.qmax = take_number(reader, 0, 255, "a matrix's highest code");
        take_words(reader, chosen * PACKED_ARRAYS, "a matrix");
        for (int i = 0; i < PACKED_ARRAYS; i++) matrix->arrays[i] = take_array(reader, false);
        take_words(reader, (packings - chosen - 1) * PACKED_ARRAYS, "a matrix");
        lay_out_matrix(&source, matrix);
        if (!model->info.shares_weights) repack(reader, &source, matrix);
    }
}

static const autoq_tensor *read_tensors(Reader *reader, int *count) {
    *count = take_count(reader, 0, MOST_TENSORS, "the number of inputs or outputs");
    autoq_tensor *tensors = allocate(reader, *count, sizeof(autoq_tensor));
    for (autoq_tensor *tensor = tensors; tensor < tensors + *count; tensor++) {
        tensor->name = take_text(reader, "a tensor's name");
        tensor->type = take_number(reader, 0, LENGTH(TYPES) - 1, "a tensor's type");
        tensor->rank = take_number(reader, 0, AUTOQ_MOST_AXES, "a tensor's rank");
        for (int axis = 0; axis < tensor->rank; axis++)
            tensor->shape[axis] = take_number(reader, -1, INT32_MAX, "a tensor's size");
    }
    return tensors;
}

static void read_layout(Reader *reader, const Branch *branch, int rank, StoredView *view) {
    const int64_t last = size_count(branch) - 1;
    for (int axis = 0; axis < rank; axis++) {
        view->shape[axis] = take_number(reader, 0, last, "the number of a size");
        view->strides[axis] = take_number(reader, 0, last, "the number of a stride");
    }
}

/* The sizes in a Packed struct depend on the instruction set, so they are set here. The block is checked afterwards. */
static void read_block(Reader *reader, Branch *branch) {
    branch->words = take_count(reader, WORDS_OF(Program), MOST_PROGRAM_WORDS, "a program's length");
    int64_t *block = take_words(reader, branch->words, "a program");
    for (int64_t left = take_count(reader, 0, MOST_ARRAYS, "the number of packed matrices"); left > 0; left--) {
        const int64_t word = take_number(reader, 0, branch->words - WORDS_OF(Packed), "a matrix's place");
        Packed *place = (Packed *)(block + word);
        const Packed *packed = &reader->matrices[take_number(reader, 0, reader->matrix_count - 1, "a matrix")].packed;
        place->depth = packed->depth;
        place->bytes = packed->bytes;
    }
    branch->block = block;
    memcpy(&branch->counts, block, sizeof(Program));
}

/* A weight is an array, or one of a matrix's. */
static void read_weights(Reader *reader, Branch *branch) {
    const int64_t count = take_count(reader, 0, MOST_ARRAYS, "a program's number of weights");
    branch->weights = allocate(reader, count, sizeof(Memory));
    for (int64_t i = 0; i < count; i++) {
        const int64_t matrix = take_number(reader, -1, reader->matrix_count - 1, "a weight's matrix");
        if (matrix < 0) branch->weights[i] = take_array(reader, true);
        else branch->weights[i] = reader->matrices[matrix].arrays[take_number(reader, 0, PACKED_ARRAYS - 1, "a part")];
    }
    const Engine *engine = &reader->model->engine;
    Instance *instance = NULL;
    char reason[REASON_BYTES];
    const int64_t status =
        engine->new_instance(branch->block, branch->words, branch->weights, count, &instance, reason);
    engine->free_instance(instance);
    if (status == NO_MEMORY) refuse_file(reader, AUTOQ_NO_MEMORY, "out of memory");
    if (status) DAMAGED(reader, "in a program, %s", reason);
}

/* Only a start's outputs may be counters, which have a shape and no region. */
static void read_branch(Reader *reader, const Function *function, Branch *branch) {
    read_block(reader, branch);
    read_weights(reader, branch); /* from here on its counts are sound */
    const Program *counts = &branch->counts;
    if (counts->inputs != function->input_count) DAMAGED(reader, "a program takes another number of inputs");
    if (counts->outputs > MOST_TENSORS) DAMAGED(reader, "a program has more than %d outputs", MOST_TENSORS);

    branch->guard_texts = allocate(reader, counts->guards, sizeof(char *));
    for (int64_t i = 0; i < counts->guards; i++) branch->guard_texts[i] = take_text(reader, "a guard's text");
    branch->symbols = allocate(reader, counts->symbols, sizeof(StoredSymbol));
    for (StoredSymbol *symbol = branch->symbols; symbol < branch->symbols + counts->symbols; symbol++) {
        symbol->input = take_number(reader, 0, function->input_count - 1, "a symbol's input");
        symbol->axis = take_number(reader, 0, function->inputs[symbol->input].rank - 1, "a symbol's axis");
        symbol->example = take_number(reader, 0, INT32_MAX, "a symbol's example");
    }
    branch->inputs = allocate(reader, function->input_count, sizeof(StoredView));
    for (int i = 0; i < function->input_count; i++) {
        branch->inputs[i].region = first_input_region(branch) + i;
        read_layout(reader, branch, function->inputs[i].rank, &branch->inputs[i]);
    }
    const int64_t last_region = first_input_region(branch) + counts->inputs + counts->outputs - 1;
    branch->outputs = allocate(reader, function->output_count, sizeof(StoredView));
    for (int i = 0; i < function->output_count; i++) {
        const bool may_be_a_counter = function == &reader->model->generation.start && i > START_STATE;
        branch->outputs[i].region = take_number(reader, NO_REGION, last_region, "an output's region");
        if (branch->outputs[i].region < FIRST_WEIGHT_REGION && (branch->outputs[i].region || !may_be_a_counter))
            DAMAGED(reader, "an output has no memory");
        branch->outputs[i].offset = take_number(reader, 0, size_count(branch) - 1, "the number of an offset");
        read_layout(reader, branch, function->outputs[i].rank, &branch->outputs[i]);
    }
}

/* The engine checks a step's words whenever it runs one. */
static void read_step(Reader *reader, Branch *branch) {
    read_block(reader, branch);
    read_weights(reader, branch);
    branch->copies_caches = take_number(reader, 0, 1, "whether a step copies");
    branch->step_words = take_count(reader, 0, MOST_PROGRAM_WORDS, "a step's length");
    branch->step = take_words(reader, branch->step_words, "a step");
}

/* Returns the first of its programs, which are yet to be read. */
static Branch *add_branches(Reader *reader, Function *function) {
    autoq_model *model = reader->model;
    function->first_branch = model->branch_count;
    function->branch_count = take_count(reader, 1, MOST_BRANCHES, "the number of programs");
    model->branch_count += function->branch_count;
    return model->branches + function->first_branch;
}

static void read_function(Reader *reader, Function *function) {
    function->inputs = read_tensors(reader, &function->input_count);
    function->outputs = read_tensors(reader, &function->output_count);
    Branch *branches = add_branches(reader, function);
    for (int64_t i = 0; i < function->branch_count; i++) read_branch(reader, function, branches + i);
}

INLINE bool is_matrix_of(const autoq_tensor *tensor, autoq_type type) {
    return tensor->type == type && tensor->rank == 2;
}

static const int64_t *take_list(Reader *reader, int64_t *count, const char *what) {
    *count = take_count(reader, 0, MOST_DESCRIPTION_WORDS, what);
    return take_words(reader, *count, what);
}

/* The chooser checks its own settings whenever one is made. */
static void read_choice(Reader *reader, Generation *generation) {
    ChoiceSettings *choice = &generation->choice;
    choice->ends = take_list(reader, &choice->end_count, "the end tokens");
    choice->rules = take_list(reader, &choice->rule_words, "the rules");
    const int64_t last_rule = MAX(choice->rule_words - WORDS_OF(ChoiceRule), -1);
    generation->padding_rule = take_number(reader, -1, last_rule, "a rule's place");
    choice->pad = take_number(reader, INT32_MIN, INT32_MAX, "the pad token");
    generation->beam_pad = take_number(reader, INT32_MIN, INT32_MAX, "the beams' pad token");
    choice->beams = take_number(reader, 1, INT32_MAX, "the number of beams");
    choice->returned = take_number(reader, 1, INT32_MAX, "the number of beams returned");
    choice->stop = take_number(reader, 0, WHEN_UNABLE_TO_IMPROVE, "when beams stop");
    memcpy(&choice->length_penalty, take_words(reader, 1, "the length penalty"), sizeof(double));
}

static void read_generation(Reader *reader, Generation *generation) {
    generation->continues_prompts = take_number(reader, 0, 1, "whether prompts are continued");
    generation->positions = take_number(reader, 0, INT64_MAX, "the number of positions");
    generation->new_tokens = take_number(reader, 0, INT32_MAX, "the number of new tokens");
    generation->max_length = take_number(reader, 0, INT32_MAX, "the greatest length");
    generation->masked_token = take_number(reader, -1, INT32_MAX, "the token that is masked");
    generation->serves_beams = take_number(reader, 0, 1, "whether beams are served");
    read_choice(reader, generation);

    const Function *start = &generation->start;
    read_function(reader, &generation->start);
    const bool takes_prompts = start->input_count == START_INPUTS && is_matrix_of(start->inputs, AUTOQ_INT64) &&
                               is_matrix_of(start->inputs + START_MASK, AUTOQ_INT64);
    const bool gives_a_state = start->output_count > START_STATE && is_matrix_of(start->outputs, AUTOQ_FLOAT32) &&
                               is_matrix_of(start->outputs + START_STATE, AUTOQ_INT64);
    if (!takes_prompts || !gives_a_state) DAMAGED(reader, "its generation does not lead from prompts to logits");
    Branch *steps = add_branches(reader, &generation->steps);
    for (int64_t i = 0; i < generation->steps.branch_count; i++) read_step(reader, steps + i);
}

static void read_description(Reader *reader) {
    autoq_model *model = reader->model;
    read_header(reader);
    model->info.notes = take_text(reader, "the notes");
    read_arrays(reader);
    read_matrices(reader);
    model->branches = allocate(reader, BRANCH_KINDS * MOST_BRANCHES, sizeof(Branch));
    read_function(reader, &model->forward);
    model->info.input_count = model->forward.input_count;
    model->info.inputs = model->forward.inputs;
    model->info.output_count = model->forward.output_count;
    model->info.outputs = model->forward.outputs;
    const char *why_not = take_text(reader, "why it does not generate");
    if (*why_not) model->info.why_no_generation = why_not;
    else read_generation(reader, &model->generation);
    if (reader->next != reader->end) DAMAGED(reader, "its description goes on after its last program");
}

/* By itself, so that no variable changes between the jump's two ends. */
NOINLINE bool read_until_refused(Reader *reader) {
    if (setjmp(reader->refused)) return false;
    read_description(reader);
    return true;
}

static autoq_status read_file(autoq_model *model, const char *file, int64_t bytes, autoq_error *error) {
    Reader reader = {.model = model, .error = error, .file = file, .file_bytes = bytes};
    const bool is_read = read_until_refused(&reader);
    free(reader.scratch);
    return is_read ? AUTOQ_OK : error->status;
}
