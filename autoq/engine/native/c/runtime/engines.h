/* Finds out which instruction sets this CPU has, and loads the engine's library for one from beside this library. */
#pragma once
#include <dlfcn.h>
#include <limits.h>
#include <unistd.h>

/* The engine's declarations, without their symbols. */
#include "../jobs/declare.h"
#undef EXPORT
#define EXPORT
#include "../autoq.h"
#include "../compiler.h"
#include "../decoding/decoder.h"
#include "errors.h"

#ifdef __x86_64__
#include <cpuid.h>

static bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_avx512_vnni(void) { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

/* GCC knows its name only from version 11. */
static bool has_avx_vnni(void) {
    unsigned last_subleaf, a, b, c, d;
    if (!has_avx2() || !__get_cpuid_count(7, 0, &last_subleaf, &b, &c, &d) || last_subleaf < 1) return false;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}

#define INSTRUCTION_SETS(SET) SET(avx512_vnni) SET(avx_vnni) SET(avx512) SET(avx2)
#else
#ifdef __APPLE__
#include <sys/sysctl.h>

static bool has_neon_dot(void) { return true; }

static bool has_neon_i8mm(void) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &value, &size, NULL, 0) && value;
}
#else
#include <sys/auxv.h>

static bool has_neon_dot(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
static bool has_neon_i8mm(void) { return has_neon_dot() && getauxval(AT_HWCAP2) >> 13 & 1; }
#endif
#define INSTRUCTION_SETS(SET) SET(neon_i8mm) SET(neon_dot)
#endif

/* As in instruction_sets.py: the fastest first, and the last runs wherever any does. */
#define SET_ENTRY(name) {#name, has_##name},
static const struct {
    const char *name;
    bool (*is_present)(void);
} SETS[] = {INSTRUCTION_SETS(SET_ENTRY)};

#define ENGINE_FUNCTIONS(F) \
    F(new_instance) F(free_instance) F(bind_sizes) F(region_bytes) F(check_instance) F(run_instance) F(run) \
    F(panel_outputs) F(packed_depth) F(panel_bytes) F(pack) F(unpack) F(fault_in_packed) F(prefer_huge_pages) \
    F(new_chooser) F(free_chooser) F(chooser_progress) F(choose_tokens) F(chosen_length) F(read_chosen) \
    F(new_decoder) F(free_decoder) F(decode)
#define FUNCTION_FIELD(name) __typeof__(name) *name;

typedef struct {
    const char *name;
    int64_t build;
    ENGINE_FUNCTIONS(FUNCTION_FIELD)
} Engine;

static char own_folder[PATH_MAX];

/* At once, since this library's name may be relative to a working folder that will change. */
__attribute__((constructor)) static void find_own_folder(void) {
    Dl_info own;
    if (dladdr(SETS, &own) && realpath(own.dli_fname, own_folder)) *strrchr(own_folder, '/') = 0;
    else own_folder[0] = 0;
}

/* A library has one name in an exported folder, and another in autoq's package. */
static bool find_library(const char *name, char *path, size_t size) {
    snprintf(path, size, "%s/libautoq_%s.so", own_folder, name);
    if (access(path, F_OK)) snprintf(path, size, "%s/_%s.abi3.so", own_folder, name);
    return own_folder[0] && !access(path, F_OK);
}

/* `name` is NULL for the fastest whose library is there. A library stays loaded. */
static autoq_status load_engine(const char *name, Engine *engine, autoq_error *error) {
    char path[PATH_MAX + 64];
    bool has_any = false;
    engine->name = NULL;
    for (int i = 0; i < LENGTH(SETS) && !engine->name; i++) {
        if ((name && strcmp(name, SETS[i].name)) || !SETS[i].is_present()) continue;
        has_any = true;
        if (find_library(SETS[i].name, path, sizeof path)) engine->name = SETS[i].name;
    }
    const char *needed = name ? name : SETS[LENGTH(SETS) - 1].name;
    if (!has_any) return report(error, AUTOQ_UNSUPPORTED, "this CPU has no instruction set \"%s\"", needed);
    if (!engine->name) return report(error, AUTOQ_UNSUPPORTED, "%s lacks the library for %s", own_folder, needed);

    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return report(error, AUTOQ_UNSUPPORTED, "%s", dlerror());
    const int64_t *build = dlsym(library, "engine_build");
    bool is_whole = build;
#define FIND_FUNCTION(name) is_whole &= (engine->name = (__typeof__(name) *)dlsym(library, #name)) != NULL;
    ENGINE_FUNCTIONS(FIND_FUNCTION)
    if (!is_whole) return report(error, AUTOQ_UNSUPPORTED, "%s is not this runtime's engine", path);
    engine->build = *build;
    return AUTOQ_OK;
}
