/* The queue of events between the engine's thread, which writes, and one reader. */
#pragma once

#include "lathe.h"

/* A request pauses while this many of its events wait to be fetched. The reader fetches them all at
 * once, so a stream holds at most twice as many, and one step's more. */
enum { STREAM_MAX_UNREAD = 1024 };

/* `wake` is called on the reader's thread when it frees the stream, or makes room in a full one.
 * The result, NULL if memory ran out, needs both stream_end and lathe_stream_free. */
lathe_stream *stream_create(const lathe_request *request, int32_t embedding_width,
                            void (*wake)(void *context), void *wake_context);

/* For a stream that neither side has been given. */
void stream_destroy(lathe_stream *stream);

bool stream_is_full(const lathe_stream *stream);
bool stream_is_abandoned(const lathe_stream *stream);

/* Copies the event and all that it points to. False if memory ran out. */
bool stream_push(lathe_stream *stream, const lathe_event *event);
/* Queues the END event, which cannot fail, and gives up the writer's share of the stream. */
void stream_end(lathe_stream *stream, const lathe_event *event);
