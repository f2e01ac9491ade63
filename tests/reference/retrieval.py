"""The library's calls that embed and rerank, through ctypes."""

import ctypes as c

import numpy as np
from library import EVENT_EMBEDDING, Event, Model, call, events, fields, library, token_array

EVENT_SCORE = 9


class Input(c.Structure):
    _fields_ = fields(
        (c.POINTER(c.c_int32), "tokens"),
        (c.c_size_t, "count second_start unpooled_count cut_count"),
    )


class InputOptions(c.Structure):
    _fields_ = fields(
        (c.c_size_t, "size"),
        (c.c_char_p, "prompt_name prompt"),
        (c.c_int32, "max_tokens"),
        (c.c_bool, "truncate control"),
    )


class ScoreEvent(c.Structure):
    _fields_ = fields((Event, "start"), (c.c_float, "score logit"))


class Retriever(Model):
    def prepare(self, texts, prompt_name=None, truncate=True):
        """Of one text, or of a query and a document."""
        options = InputOptions(c.sizeof(InputOptions), prompt_name and prompt_name.encode())
        options.truncate = truncate
        given = [x for text in map(str.encode, texts) for x in (text, c.c_size_t(len(text)))]
        made = c.POINTER(Input)()
        name = "lathe_embed_input" if len(texts) == 1 else "lathe_rerank_input"
        call(name, self.handle, *given, c.byref(options), c.byref(made))
        ready = Input.from_buffer_copy(made.contents)
        ready.tokens = token_array(ready.tokens[: ready.count])
        library().lathe_free(made)
        return ready

    def submit(self, function, ready):
        request, stream = c.create_string_buffer(1024), c.c_void_p()
        library().lathe_request_init(self.handle, request, c.c_size_t(len(request)))
        library().lathe_request_set_input(request, c.byref(ready))
        call(function, self.handle, request, c.byref(stream))
        return events(stream)

    def encode(self, texts, **options):
        """[len(texts), width]. All are queued before any is read, so they share steps."""
        streams = [self.submit("lathe_embed", self.prepare([text], **options)) for text in texts]
        width = self.info.width
        rows = [e.embedding[:width] for s in streams for e in s if e.kind == EVENT_EMBEDDING]
        return np.array(rows, np.float32)

    def predict(self, pairs):
        streams = [self.submit("lathe_rerank", self.prepare(pair)) for pair in pairs]
        found = (e for s in streams for e in s if e.kind == EVENT_SCORE)
        return np.array([ScoreEvent.from_address(c.addressof(e)).score for e in found])
