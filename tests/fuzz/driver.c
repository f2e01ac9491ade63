/* Stands in for libFuzzer where the compiler has none: runs each seed, then blind mutations.
 *
 *     fuzz_NAME RUNS DICTIONARY SEED...
 *
 * The same arguments give the same inputs. One that fails is left in ./failed-input. */
#include <fcntl.h>
#include <sanitizer/common_interface_defs.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "../unit/byte_model.h"
#include "base/common.h"
#include "support/fuzz.h"

static buffer input;

static void save_input(void) {
    int file = open("failed-input", O_WRONLY | O_CREAT | O_TRUNC, 0644);
    if (file >= 0 && write(file, input.data, input.length) >= 0) close(file);
}

static void on_abort(int number) {
    (void)number;
    save_input();
}

static void read_file(const char *path, buffer *contents) {
    FILE *file = fopen(path, "rb");
    REQUIRE(file);
    buffer_truncate(contents, 0);
    buffer_append(contents, "", 0);
    char piece[4096];
    for (size_t length; (length = fread(piece, 1, sizeof piece, file));)
        buffer_append(contents, piece, length);
    fclose(file);
    REQUIRE(!contents->failed);
}

/* Each line of the dictionary is a word in quotes, with every byte as \xHH. */
static size_t pick_word(const buffer *dictionary, uint64_t *seed, char word[64]) {
    const char *at = dictionary->data + random_below(seed, (uint32_t)dictionary->length);
    while (at > dictionary->data && at[-1] != '\n') at--;
    size_t length = 0;
    for (at++; *at == '\\' && length < 64; at += 4) word[length++] = (char)strtol(at + 2, NULL, 16);
    return length;
}

/* Changes a byte, or replaces a few with a word or with a piece from elsewhere. */
static void mutate(const buffer *dictionary, uint64_t *seed) {
    if (!input.length) return;
    size_t at = random_below(seed, (uint32_t)input.length), left = input.length - at;
    size_t from = random_below(seed, (uint32_t)input.length);
    size_t cut = (size_t)min64(random_below(seed, 6), (int64_t)left), length = 0;
    char added[64];
    switch (random_below(seed, 4)) {
    case 0: input.data[at] = (char)(input.data[at] ^ 1 << random_below(seed, 8)); return;
    case 1: input.data[at] = input.data[from]; return;
    case 2: length = pick_word(dictionary, seed, added); break;
    default:
        length = (size_t)min64(random_below(seed, 24), (int64_t)(input.length - from));
        memcpy(added, input.data + from, length);
    }
    REQUIRE(buffer_extend(&input, length));
    memmove(input.data + at + length, input.data + at + cut, left - cut);
    memcpy(input.data + at, added, length);
    buffer_truncate(&input, input.length - cut);
}

int main(int argc, char **argv) {
    REQUIRE(argc > 3);
    __sanitizer_set_death_callback(save_input);
    signal(SIGABRT, on_abort);
    long runs = strtol(argv[1], NULL, 10), seed_count = argc - 3;
    buffer dictionary = {0};
    read_file(argv[2], &dictionary);
    uint64_t seed = 1;
    for (long run = 0; run < seed_count + runs; run++) {
        read_file(argv[3 + run % seed_count], &input);
        for (bool again = run >= seed_count; again; again = random_below(&seed, 3) == 0)
            mutate(&dictionary, &seed);
        uint8_t *exact = malloc(input.length ? input.length : 1); /* so that overruns are seen */
        REQUIRE(exact);
        LLVMFuzzerTestOneInput(memcpy(exact, input.data, input.length), input.length);
        free(exact);
    }
    buffer_free(&dictionary);
    buffer_free(&input);
    printf("%ld inputs\n", seed_count + runs);
    return 0;
}
