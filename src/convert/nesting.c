/* For a family whose text model has no class with a head in transformers. Its folder is that of the
 * whole model, without the tensors of the towers. */
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "convert/conversion.h"

static void nest_tensors(conversion *c) {
    static const char prefix[] = "model.";
    for (size_t i = 0; i < output_tensor_count(&c->model); i++) {
        output_tensor *t = output_tensor_at(&c->model, i);
        if (strncmp(t->name, prefix, strlen(prefix)) != 0) continue;
        char name[sizeof t->name];
        snprintf(name, sizeof name, "model.language_model.%.128s", t->name + strlen(prefix));
        memcpy(t->name, name, sizeof name);
    }
}

void conversion_nest(conversion *c) {
    if (c->target->has_gguf_names || !c->notes.whole_class) return;
    nest_tensors(c);
    conversion_unset(c, "architectures");
    json_object *text = c->model.settings, *whole = json_object_new_object();
    c->failed |= !whole;
    if (!whole) return;
    c->model.settings = whole;
    json_push(&c->failed, conversion_set(c, "architectures", json_object_new_array()),
              json_object_new_string(c->notes.whole_class));
    conversion_set(c, "model_type", json_object_new_string(c->notes.architecture.hugging_face));
    conversion_set(c, "dtype", json_object_get(json_get(text, "dtype")));
    conversion_set(c, "tie_word_embeddings",
                   json_object_get(json_get(text, "tie_word_embeddings")));
    conversion_set(c, "text_config", text);
}
