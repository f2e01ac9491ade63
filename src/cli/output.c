/* Text that must not drive the terminal that shows it. */
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"

enum { DELETE = 0x7f, C1_LEAD = 0xc2, C1_END = 0xa0 }; /* U+0080 to U+009F are C2 80 to C2 9F */

void cli_write_text(FILE *stream, const char *text, size_t length) {
    if (!isatty(fileno(stream))) {
        fwrite(text, 1, length, stream);
        return;
    }
    const unsigned char *bytes = (const unsigned char *)text;
    for (size_t i = 0; i < length; i++) {
        unsigned char byte = bytes[i];
        if (byte == C1_LEAD && i + 1 < length && bytes[i + 1] < C1_END)
            fprintf(stream, "<U+%04X>", bytes[++i]);
        else if (byte == DELETE || (byte < ' ' && byte != '\n' && byte != '\t'))
            fprintf(stream, "^%c", byte ^ 0x40);
        else
            fputc(byte, stream);
    }
}

void cli_write_string(FILE *stream, const char *text) {
    cli_write_text(stream, text, strlen(text));
}
