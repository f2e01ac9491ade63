/* The APR container's check vector, written and read back. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/mapped_file.h"
#include "convert/apr_target.h"
#include "convert/output.h"
#include "formats/apr/apr.h"

static const float VALUES[] = {1, 2, 3, 4, 5, 6};

static lathe_status write_demo(const output_model *model, output *out, lathe_error *error) {
    apr_entry entry = {.name = "w", .tensor = output_tensor_at(model, 0)};
    return apr_write_container("{\"model_type\":\"demo\"}", &entry, 1, out, error);
}

static void check_bytes(const char *path) {
    mapped_file *file;
    assert_int_equal(mapped_file_open(path, &file, NULL), LATHE_OK);
    assert_int_equal(file->size, 260);
    apr_header header;
    memcpy(&header, file->data, sizeof header);
    assert_int_equal(header.index_offset, 128);
    assert_int_equal(header.data_offset, 192);
    assert_int_equal(header.checksum, 0xA8074E8E);
    assert_memory_equal(file->data + 256, "\xef\xd0\x63\x03", 4);
    mapped_file_free(file);
}

static void check_reading(const char *path) {
    model_file *source;
    assert_int_equal(model_file_open(path, &source, NULL), LATHE_OK);
    assert_int_equal(model_file_verify(source, 1, NULL), LATHE_OK);
    const tensor *w = model_file_find_tensor(source, "w");
    assert_true(w && w->type == TYPE_F32 && w->rank == 2 && w->shape[0] == 2 && w->shape[1] == 3 &&
                memcmp(w->data, (const uint8_t *)VALUES, w->bytes) == 0);
    model_file_free(source);
}

static void the_check_vector_is_reproduced(void **state) {
    (void)state;
    weight matrix = {.type = TYPE_F32, .rows = 2, .columns = 3, .data = (const uint8_t *)VALUES};
    output_tensor w = {.rank = 2, .shape = {2, 3}, .parts = &matrix, .part_count = 1};
    output_model model = {0};
    buffer_append(&model.tensors, &w, sizeof w);
    staging place = {.path = "/tmp/lathe-apr-XXXXXX"};
    assert_int_equal(close(mkstemp(place.path)), 0);
    unlink(place.path);
    lathe_convert_options options = {.threads = 1};
    assert_int_equal(
        output_write_model(&(target){.write = write_demo}, &model, &place, &options, NULL),
        LATHE_OK);
    check_bytes(place.path);
    check_reading(place.path);
    unlink(place.path);
    output_model_free(&model);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_check_vector_is_reproduced)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
