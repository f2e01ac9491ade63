#include "server/http/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"

static bool describe(listener *l) {
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    char host[128], port[8];
    if (getsockname(l->socket, (struct sockaddr *)&address, &size) ||
        getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return false;
    snprintf(l->url, sizeof l->url, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host,
             port);
    l->on_loopback = !strncmp(host, "127.", 4) || !strcmp(host, "::1");
    return true;
}

static bool listen_at(int socket, const struct addrinfo *address) {
    const int on = 1;
    return !fcntl(socket, F_SETFD, FD_CLOEXEC) && !fcntl(socket, F_SETFL, O_NONBLOCK) &&
           !setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) &&
           !setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on) &&
           !bind(socket, address->ai_addr, address->ai_addrlen) && !listen(socket, SOMAXCONN);
}

lathe_status listener_open(const char *host, int port, listener *opened, lathe_error *error) {
    char digits[8];
    snprintf(digits, sizeof digits, "%hu", (unsigned short)port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *address;
    int failure = getaddrinfo(host, digits, &hints, &address);
    if (failure)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "cannot listen on %s: %s; check --host", host,
                    gai_strerror(failure));
    opened->socket = socket(address->ai_family, SOCK_STREAM, 0);
    bool listens = opened->socket >= 0 && listen_at(opened->socket, address) && describe(opened);
    failure = errno;
    freeaddrinfo(address);
    if (listens) return LATHE_OK;
    if (opened->socket >= 0) close(opened->socket);
    return FAIL(error, LATHE_ERROR_IO,
                "cannot listen on %s port %s: %s; choose another --host or --port", host, digits,
                strerror(failure));
}
