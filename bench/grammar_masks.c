/* Times the compiling of schemas, and their masks along replies that a model might write.
 *
 *     make bench-grammar MODEL=a-model-or-just-its-tokenizer
 *
 * "First" is one reply with an empty cache of masks; "later" is the mean of the following ones.
 * All times are the processor's, on one thread. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

enum { REPEATS = 20, FUNCTIONS = 40 };

/* Schemas and replies are written with ' for ". */
#define PROSE                                                                                    \
    "The survey ship left harbour at dawn, and by noon its crew had charted the northern reef, " \
    "logged two wrecks and replaced a failing sonar. The captain called it \\'a fair day\\'."
#define EDIT_SCHEMA                                                                           \
    "{'type':'object','properties':{'path':{'type':'string'},'old':{'type':'string'},"        \
    "'new':{'type':'string','maxLength':65536},'all':{'type':'boolean'},"                     \
    "'limit':{'type':'integer','minimum':1,'maximum':%d},'mode':{'enum':['exact','fuzzy']}}," \
    "'required':['path','old','new'],'additionalProperties':false}"

typedef struct workload {
    const char *name, *schema, *reply;
    int functions; /* if any, the schema is a format, and gives the arguments of each */
} workload;

static const workload WORKLOADS[] = {
    {"any object", "{'type':'object'}",
     "{\n  'title': 'Survey',\n  'text': '" PROSE
     "',\n  'depths': [12.5, 40, 7.25],\n  'ok': true\n}",
     0},
    {"records",
     "{'$defs':{'P':{'type':'object','properties':{'name':{'type':'string'},'age':{'type':"
     "'integer','minimum':0,'maximum':130},'role':{'enum':['captain','mate','cook']},'note':{"
     "'anyOf':[{'type':'string'},{'type':'null'}]},'score':{'type':'number'}},'required':['name',"
     "'age','role']}},'type':'object','properties':{'summary':{'type':'string'},'crew':{'type':"
     "'array','items':{'$ref':'#/$defs/P'}}},'required':['summary','crew']}",
     "{'summary': '" PROSE "', 'crew': [{'name': 'The first sailor', 'age': 41, 'role': 'captain', "
     "'note': null, 'score': 0.93}, {'name': 'The second sailor', 'age': 29, 'role': 'cook', "
     "'note': 'Joined at the last port', 'score': 0.71}]}",
     0},
    {"recursive union",
     "{'anyOf':[{'type':'number'},{'properties':{'left':{'$ref':'#'},'plus':{'$ref':'#'}},'type':"
     "'object','required':['left','plus']},{'properties':{'left':{'$ref':'#'},'times':{'$ref':'#'}"
     "},'type':'object','required':['left','times']}]}",
     "{'left': {'left': {'left': 1.5, 'plus': 20}, 'times': {'left': 3, 'plus': {'left': 400, "
     "'times': -5}}}, 'plus': {'left': 6, 'times': 7}}",
     0},
    {"bounded strings",
     "{'type':'object','properties':{'title':{'type':'string','minLength':3,'maxLength':40},"
     "'text':{'type':'string','maxLength':200}},'required':['title','text']}",
     "{'title': 'A day on the northern reef', 'text': '" PROSE "'}", 0},
    {"formats",
     "{'type':'object','properties':{'id':{'type':'string','format':'uuid'},'at':{'type':'string',"
     "'format':'date-time'},'mail':{'type':'string','format':'email'},'link':{'type':'string',"
     "'format':'uri'}},'required':['id','at','mail','link']}",
     "{'id': '3f2b8c1e-9d4a-4e7b-a1c5-0b6d2e8f7a93', 'at': '2024-02-29T18:30:00Z', 'mail': "
     "'harbour.office@example.com', 'link': 'https://example.com/charts/north?depth=40'}",
     0},
    {"patterns",
     "{'type':'object','properties':{'code':{'type':'string','pattern':'^[A-Z]{3}-[0-9]{4}$'},"
     "'slug':{'type':'string','pattern':'^[a-z]+(-[a-z]+)*$'},'words':{'type':'string','pattern':"
     "'^[A-Za-z ,.]{1,200}$'}},'required':['code','slug','words']}",
     "{'code': 'REF-2041', 'slug': 'a-day-on-the-northern-reef', 'words': 'The survey ship left "
     "harbour at dawn, and by noon its crew had charted the northern reef, logged two wrecks and "
     "replaced a failing sonar.'}",
     0},
    {"40 functions", EDIT_SCHEMA,
     "edit_17 {'path': 'src/reef.c', 'old': 'int depth = 0;\\n    return depth;', 'new': "
     "'/* " PROSE " */\\n    return sound(&ship);', 'limit': 3}",
     FUNCTIONS},
};

static lathe_error error;

static void check(bool is_fine, const char *what) {
    if (is_fine) return;
    fprintf(stderr, "%s: %s\n", what, error.message);
    exit(1);
}

static double cpu_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }

static void with_real_quotes(char *out, size_t size, const char *text) {
    snprintf(out, size, "%s", text);
    for (char *quote = out; (quote = strchr(quote, '\''));) *quote = '"';
}

static grammar_part describe_schema(grammar_builder *builder, const char *written,
                                    bool is_arguments) {
    char text[4096];
    json_object *schema;
    with_real_quotes(text, sizeof text, written);
    check(json_parse_text(text, strlen(text), &schema, &error) == LATHE_OK, written);
    grammar_part part =
        grammar_value(builder, schema, &(grammar_style){.is_arguments = is_arguments});
    json_object_put(schema);
    return part;
}

static grammar_part describe(grammar_builder *builder, const workload *load) {
    if (!load->functions) return describe_schema(builder, load->schema, false);
    grammar_part calls[FUNCTIONS];
    for (int i = 0; i < load->functions; i++) {
        char name[32], schema[1024];
        snprintf(name, sizeof name, "edit_%d ", i);
        snprintf(schema, sizeof schema, load->schema, 100 + i);
        calls[i] = GRAMMAR_SEQUENCE(builder, grammar_text(builder, name),
                                    describe_schema(builder, schema, true));
    }
    return grammar_choice(builder, calls, (size_t)load->functions);
}

/* From the schema's text to its grammar. */
static double time_compiling(grammar_cache *cache, const workload *load, grammar **compiled) {
    double start = cpu_seconds();
    grammar_builder builder = {0};
    check(grammar_compile(cache, &builder, describe(&builder, load), compiled, &error) == LATHE_OK,
          load->name);
    grammar_builder_free(&builder);
    return cpu_seconds() - start;
}

typedef struct reply_tokens {
    lathe_token *tokens;
    size_t count;
} reply_tokens;

/* A mask and an accepted token, for the whole reply. */
static double time_reply(grammar *compiled, reply_tokens reply, uint32_t *mask) {
    double start = cpu_seconds();
    grammar_matcher *matcher = grammar_matcher_create(compiled, true);
    check(matcher, "out of memory");
    for (size_t i = 0; i < reply.count; i++) {
        lathe_token token = reply.tokens[i];
        check(grammar_matcher_mask(matcher, mask, &error) == LATHE_OK, "no mask");
        check(mask[token / 32] >> token % 32 & 1, "the mask forbids a valid reply");
        check(grammar_matcher_drop_fragments(matcher, mask, &error) == LATHE_OK, "no mask");
        check(grammar_matcher_accept(matcher, token), "a valid reply is refused");
    }
    grammar_matcher_free(matcher);
    return cpu_seconds() - start;
}

typedef struct timings {
    double tokens, index, first, later; /* the last three in seconds */
} timings;

static void run(const lathe_tokenizer *tokenizer, const workload *load, uint32_t *mask,
                timings *sum) {
    grammar_cache *cache;
    grammar *compiled;
    check(grammar_cache_create(tokenizer, tokenizer_size(tokenizer), GRAMMAR_CACHE_DEFAULT_BYTES,
                               &cache, &error) == LATHE_OK,
          "no cache");
    sum->index += time_compiling(cache, &(workload){.schema = "{'const':0}"}, &compiled);
    grammar_release(compiled);
    double compiling = time_compiling(cache, load, &compiled);
    grammar_release(compiled);
    double cached = time_compiling(cache, load, &compiled);

    char text[4096];
    reply_tokens reply;
    with_real_quotes(text, sizeof text, load->reply);
    check(lathe_tokenize(tokenizer, text, strlen(text), 0, &reply.tokens, &reply.count, &error) ==
              LATHE_OK,
          load->name);
    double first = time_reply(compiled, reply, mask), later = 0, tokens = (double)reply.count;
    for (int i = 0; i < REPEATS; i++) later += time_reply(compiled, reply, mask) / REPEATS;
    printf("%-16s %7zu %11.2f %10.3f %10.1f %10.1f %9zu\n", load->name, reply.count,
           1e3 * compiling, 1e3 * cached, 1e6 * first / tokens, 1e6 * later / tokens,
           grammar_cache_bytes(cache) >> 10);
    sum->tokens += tokens;
    sum->first += first;
    sum->later += later;
    lathe_free(reply.tokens);
    grammar_release(compiled);
    grammar_cache_free(cache);
}

/* `start`, then `count` copies of `piece`, then `end`. */
static void time_refusal(const lathe_tokenizer *tokenizer, const char *name, const char *start,
                         const char *piece, int count, const char *end) {
    buffer text = {0};
    buffer_append_string(&text, start);
    for (int i = 0; i < count; i++) buffer_append_string(&text, piece);
    buffer_append_string(&text, end);
    json_object *schema = NULL;
    grammar_cache *cache;
    grammar *compiled;
    check(!text.failed && json_parse_text(text.data, text.length, &schema, &error) == LATHE_OK,
          name);
    check(grammar_cache_create(tokenizer, 256, 0, &cache, &error) == LATHE_OK, "no cache");
    grammar_builder builder = {0};
    double began = cpu_seconds();
    grammar_part root = grammar_value(&builder, schema, NULL);
    check(grammar_compile(cache, &builder, root, &compiled, &error) == LATHE_ERROR_ARGUMENT, name);
    printf("Refusing %s: %.0f ms\n", name, 1e3 * (cpu_seconds() - began));
    grammar_builder_free(&builder);
    grammar_cache_free(cache);
    json_object_put(schema);
    buffer_free(&text);
}

int main(int count, char **arguments) {
    check(count == 2, "usage: grammar_masks MODEL");
    lathe_tokenizer *tokenizer;
    check(lathe_tokenizer_open(arguments[1], &tokenizer, &error) == LATHE_OK, arguments[1]);
    uint32_t *mask = calloc((size_t)divide_up(tokenizer_size(tokenizer), 32), sizeof *mask);
    check(mask, "out of memory");
    printf("%-16s %7s %11s %10s %10s %10s %9s\n", "Schema", "Tokens", "Compile ms", "Cached ms",
           "First us", "Later us", "Cache KiB");
    timings sum = {0};
    size_t workloads = COUNT_OF(WORKLOADS);
    for (size_t i = 0; i < workloads; i++) run(tokenizer, &WORKLOADS[i], mask, &sum);
    printf("%-16s %7.0f %22s %10.1f %10.1f\n", "All", sum.tokens, "", 1e6 * sum.first / sum.tokens,
           1e6 * sum.later / sum.tokens);
    printf("Indexing %d tokens, once: %.0f ms\n", tokenizer_size(tokenizer),
           1e3 * sum.index / (double)workloads);
    time_refusal(tokenizer, "2 MB of schema", "{\"enum\":[", "\"a word\",", 222222, "0]}");
    time_refusal(tokenizer, "a pattern of 2^40 states", "{\"pattern\":\"a", "[ab]", 40, "$\"}");
    time_refusal(tokenizer, "2^40 combinations", "{\"allOf\":[",
                 "{\"anyOf\":[{\"minimum\":0},{\"maximum\":9}]},", 40, "{}]}");
    free(mask);
    lathe_tokenizer_free(tokenizer);
    return 0;
}
