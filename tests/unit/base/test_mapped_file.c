/* A mapped file that another program changes gives no signal, and says that it has changed. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/mapped_file.h"

enum { BYTES = 1 << 17 };
static const struct timespec LONG_AGO[] = {{1, 0}, {1, 0}};

/* Of ones, and with no name. Returns its descriptor. */
static int open_ones(mapped_file **file) {
    char path[] = "/tmp/lathe-mapped-XXXXXX";
    int descriptor = mkstemp(path);
    static uint8_t ones[BYTES];
    for (int i = 0; i < BYTES; i++) ones[i] = 1;
    assert_int_equal(write(descriptor, ones, BYTES), BYTES);
    assert_int_equal(futimens(descriptor, LONG_AGO), 0);
    assert_int_equal(mapped_file_open(path, file, NULL), LATHE_OK);
    unlink(path);
    assert_false(mapped_file_has_changed(*file));
    return descriptor;
}

static uint8_t last_byte(const volatile uint8_t *bytes) { return bytes[BYTES - 1]; }

static void a_file_cut_short_reads_as_zeros(void **state) {
    (void)state;
    mapped_file *file;
    int descriptor = open_ones(&file);
    assert_int_equal(last_byte(file->data), 1);
    assert_int_equal(ftruncate(descriptor, 0), 0);
    assert_int_equal(last_byte(file->data), 0);
    /* Even if its size and time are put back. */
    assert_int_equal(ftruncate(descriptor, BYTES), 0);
    assert_int_equal(futimens(descriptor, LONG_AGO), 0);
    assert_true(mapped_file_has_changed(file));
    mapped_file_free(file);
    close(descriptor);
}

static void a_write_in_place_is_noticed(void **state) {
    (void)state;
    mapped_file *file;
    int descriptor = open_ones(&file);
    assert_int_equal(pwrite(descriptor, "x", 1, 5), 1);
    assert_true(mapped_file_has_changed(file));
    mapped_file_free(file);
    close(descriptor);
}

static sigjmp_buf escape;

static void leave(int number) { siglongjmp(escape, number); }

static void the_program_keeps_its_own_faults(void **state) {
    (void)state;
    struct sigaction before, after;
    sigaction(SIGBUS, &(struct sigaction){.sa_handler = leave}, &before);
    mapped_file *file;
    int descriptor = open_ones(&file);
    uint8_t *own = mmap(NULL, BYTES, PROT_READ, MAP_PRIVATE, descriptor, 0);
    assert_int_equal(ftruncate(descriptor, 0), 0);
    if (sigsetjmp(escape, 1) == 0) fail_msg("read %d, with no signal", last_byte(own));
    munmap(own, BYTES);
    mapped_file_free(file);
    close(descriptor);
    sigaction(SIGBUS, &before, &after);
    assert_true(after.sa_handler == leave);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_file_cut_short_reads_as_zeros),
        cmocka_unit_test(a_write_in_place_is_noticed),
        cmocka_unit_test(the_program_keeps_its_own_faults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
