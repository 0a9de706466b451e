/* Runs a JavaScript file in Duktape, and prints its value: main FILE [SCALE] */
#include <stdio.h>
#include <stdlib.h>

#include "duktape.h"

int main(int argc, char **argv) {
    static char source[1 << 16];
    FILE *file = argc > 1 ? fopen(argv[1], "r") : NULL;
    if (!file)
        return 2;
    size_t size = fread(source, 1, sizeof source, file);
    duk_context *context = duk_create_heap_default();
    duk_push_int(context, argc > 2 ? atoi(argv[2]) : 1);
    duk_put_global_string(context, "SCALE");
    int failed = duk_peval_lstring(context, source, size);
    puts(duk_safe_to_string(context, -1));
    return failed;
}
