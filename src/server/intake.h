/* Bounds the memory of requests that are still arriving. libevent holds a body until it is whole,
 * before any key is checked, and limits only each one's size. Also words the errors that libevent
 * would give such requests as HTML. Only for the loop's thread. */
#pragma once

struct bufferevent;
struct event_base;
struct evhttp_connection;

/* For evhttp_set_bevcb: the socket of a new connection, with its input counted. `context` is the
 * service. */
struct bufferevent *intake_new_socket(struct event_base *loop, void *context);
/* The connection's request has arrived whole, and no longer counts here. */
void intake_settle(struct evhttp_connection *connection);
/* Once every connection is closed. */
void intake_free(void);
