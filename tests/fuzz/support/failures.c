#include "failures.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <dirent.h>
#include <errno.h>
#include <execinfo.h>
#include <json-c/json.h>
#include <locale.h>
#include <pcre2.h>
#include <pthread.h>
#include <sanitizer/common_interface_defs.h>
#include <string.h>
#include <sys/mman.h>
#include <xxhash.h>

#include "fuzz.h"

enum { FRAMES = 8, SITES = 1 << 16 };

typedef struct site {
    uint64_t stack;  /* a hash; 0 in a free slot */
    int run, rank;   /* of its latest allocation */
    int ranks_tried; /* that have been failed */
} site;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static site sites[SITES];
static int run, rank_limit;
static bool is_armed;
static void *frames[FRAMES];

void failures_reset(int most_ranks) {
    memset(sites, 0, sizeof sites);
    rank_limit = most_ranks;
}

void failures_arm(void) {
    pthread_mutex_lock(&lock);
    run++;
    is_armed = true;
    pthread_mutex_unlock(&lock);
}

bool failures_disarm(void) {
    pthread_mutex_lock(&lock);
    bool has_failed = !is_armed;
    is_armed = false;
    pthread_mutex_unlock(&lock);
    return has_failed;
}

void failures_print_last(void) {
    for (int i = 0; i < FRAMES && frames[i]; i++) {
        char place[256];
        __sanitizer_symbolize_pc(frames[i], "%f %s:%l", place, sizeof place);
        fprintf(stderr, "    %s\n", place);
    }
}

static bool is_untried(void) {
    memset(frames, 0, sizeof frames);
    backtrace(frames, FRAMES);
    uint64_t stack = XXH3_64bits(frames, sizeof frames), slot = stack;
    while (sites[slot % SITES].stack && sites[slot % SITES].stack != stack) slot++;
    site *s = &sites[slot % SITES];
    *s = (site){stack, run, s->run == run ? s->rank + 1 : 0, s->ranks_tried};
    if (s->rank < s->ranks_tried || s->rank >= rank_limit) return false;
    s->ranks_tried++;
    return true;
}

static bool fails(void) {
    pthread_mutex_lock(&lock);
    bool is_chosen = is_armed && is_untried();
    if (is_chosen) is_armed = false;
    pthread_mutex_unlock(&lock);
    if (is_chosen) errno = ENOMEM;
    return is_chosen;
}

/* mk/fuzz.mk reads the names from the lines that start with this. */
/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses) */
#define WRAP(name, type, failure, parameters, arguments) \
    __typeof__(name) __real_##name, __wrap_##name;       \
    type __wrap_##name parameters { return fails() ? failure : __real_##name arguments; }

typedef json_object *json;
typedef pcre2_general_context *general;
typedef int entry_order(const struct dirent **, const struct dirent **);

/* clang-format off */
WRAP(malloc, void *, NULL, (size_t n), (n))
WRAP(calloc, void *, NULL, (size_t n, size_t size), (n, size))
WRAP(realloc, void *, NULL, (void *p, size_t n), (p, n))
WRAP(aligned_alloc, void *, NULL, (size_t alignment, size_t n), (alignment, n))
WRAP(strdup, char *, NULL, (const char *s), (s))
WRAP(mmap, void *, MAP_FAILED, (void *p, size_t n, int access, int flags, int file, off_t at),
     (p, n, access, flags, file, at))
WRAP(newlocale, locale_t, NULL, (int mask, const char *name, locale_t base), (mask, name, base))
WRAP(pthread_create, int, EAGAIN,
     (pthread_t *t, const pthread_attr_t *a, void *(*f)(void *), void *p), (t, a, f, p))
WRAP(scandir, int, -1,
     (const char *s, struct dirent ***out, int (*f)(const struct dirent *), entry_order *order),
     (s, out, f, order))
WRAP(json_object_new_array, json, NULL, (void), ())
WRAP(json_object_new_object, json, NULL, (void), ())
WRAP(json_object_new_boolean, json, NULL, (json_bool x), (x))
WRAP(json_object_new_double, json, NULL, (double x), (x))
WRAP(json_object_new_int64, json, NULL, (int64_t x), (x))
WRAP(json_object_new_uint64, json, NULL, (uint64_t x), (x))
WRAP(json_object_new_string, json, NULL, (const char *s), (s))
WRAP(json_object_new_string_len, json, NULL, (const char *s, int n), (s, n))
WRAP(json_object_array_add, int, -1, (json array, json item), (array, item))
WRAP(json_object_object_add, int, -1, (json o, const char *key, json item), (o, key, item))
WRAP(json_object_deep_copy, int, -1, (json o, json *to, json_c_shallow_copy_fn *f), (o, to, f))
WRAP(json_object_to_json_string, const char *, NULL, (json o), (o))
WRAP(json_object_to_json_string_ext, const char *, NULL, (json o, int flags), (o, flags))
WRAP(json_tokener_new_ex, json_tokener *, NULL, (int depth), (depth))
WRAP(json_tokener_parse_ex, json, NULL, (json_tokener *t, const char *s, int n), (t, s, n))
WRAP(json_tokener_parse, json, NULL, (const char *s), (s))
WRAP(pcre2_compile_8, pcre2_code *, (*code = PCRE2_ERROR_HEAP_FAILED, NULL),
     (PCRE2_SPTR s, size_t n, uint32_t options, int *code, size_t *at, pcre2_compile_context *c),
     (s, n, options, code, at, c))
WRAP(pcre2_jit_compile_8, int, PCRE2_ERROR_NOMEMORY, (pcre2_code *c, uint32_t how), (c, how))
WRAP(pcre2_match_context_create_8, pcre2_match_context *, NULL, (general c), (c))
WRAP(pcre2_match_data_create_8, pcre2_match_data *, NULL, (uint32_t n, general c), (n, c))
/* clang-format on */
/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses) */
